"""The places outside its tensors where a LoRA's strength is kept."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, TypeAdapter

from engine.errors import StudioError, explain_invalid
from engine.expressions import Expression, ExpressionError
from engine.files.model import Model
from engine.files.texts import parse_json, read_text
from engine.lora.keys import Root

CONFIG_NAME = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
HEADER_KEY = "lora_adapter_metadata"
MAX_ALPHA = 1e30  # times any rank, it can still be written in FP32

_HEADER_ALPHAS = ("lora_alpha", "network_alpha", "alpha")
_SECTIONS = {
    "model": ("transformer", "unet", ""),
    "te1": ("text_encoder",),
    "te2": ("text_encoder_2",),
    "te3": ("text_encoder_3",),
}
_Alpha = Annotated[float, Field(ge=-MAX_ALPHA, le=MAX_ALPHA, allow_inf_nan=False)]
_TABLE = TypeAdapter(dict[str, Any])


class PeftConfig(BaseModel):
    """The fields of a PEFT configuration that set the strength. The rest are kept as they are."""

    model_config = ConfigDict(extra="allow")

    # PEFT's default. Its LoHa and LoKr configurations call it alpha.
    lora_alpha: _Alpha = Field(8, validation_alias=AliasChoices("lora_alpha", "alpha"))
    alpha_pattern: dict[str, _Alpha] | None = None
    use_rslora: bool | None = False

    @cached_property
    def _patterns(self) -> tuple[dict[str, int], dict[int, Expression], list[float]]:
        """Plain names by their place in the list, the other patterns, and every alpha.

        A file may list each of its layers, and trying every pattern on every layer takes seconds.
        """
        names, expressions = {}, {}
        for place, pattern in reversed(list(enumerate(self.alpha_pattern or {}))):
            if re.fullmatch(r"\^?(\w|\\?\.)+", pattern):
                names[pattern.replace("\\", "")] = place
            else:
                expressions[place] = Expression(rf"(.*\.)?({pattern})", "fullmatch")
        return names, expressions, list((self.alpha_pattern or {}).values())

    def scale(self, module: str, rank: int) -> float:
        """The first pattern that matches the end of a module's name gives its alpha."""
        names, expressions, alphas = self._patterns
        endings = (module.split(".", dots)[-1] for dots in range(module.count(".") + 1))
        places = [names[name] for name in (f"^{module}", *endings) if name in names]
        places += [place for place, pattern in expressions.items() if pattern.matches(module)]
        alpha = alphas[min(places)] if places else self.lora_alpha
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class FileScales:
    """What scales the layers that have no alpha of their own."""

    path: Path
    config_path: Path | None
    sections: dict[str, PeftConfig]  # by the name of a pipeline's component; "" is the model
    alpha: float | None

    @property
    def stated_rank(self) -> int | None:
        """PEFT divides alpha by this even for a LoKr layer that has no rank of its own."""
        rank = getattr(self.sections.get(""), "r", None)
        return rank if isinstance(rank, int) and rank > 0 else None

    def scale(self, root: Root, rank: int) -> float:
        for section in _SECTIONS[root.component]:
            if config := self.sections.get(section):
                try:
                    return config.scale(root.name, rank)
                except ExpressionError as error:
                    raise _unreadable(
                        self.config_path or self.path, f"an alpha_pattern {error}"
                    ) from error
        return 1.0 if self.alpha is None else self.alpha / rank


def _unreadable(path: Path, cause: str) -> StudioError:
    return StudioError(
        f"{path}: the LoRA's strength cannot be read from it ({cause}). Download or save it again."
    )


def _config_beside(model: Model) -> Path | None:
    weights = model.headers[0].path
    config = weights.with_name(CONFIG_NAME)
    peft_names = all(name.startswith("base_model.") for name in model.tensors)
    if "cwb.merge" in model.metadata:
        # A merge has its scale folded in, so only the configuration written with it applies.
        belongs = peft_names and weights.name == PEFT_WEIGHTS
    else:
        # A folder of many LoRAs may hold one stray configuration.
        belongs = peft_names or bool(model.folder) or weights.name.startswith("adapter_model")
    return config if belongs and config.is_file() else None


def _header_sections(text: str) -> dict[str, PeftConfig]:
    tables: dict[str, dict[str, Any]] = {}
    for key, value in _TABLE.validate_python(parse_json(text)).items():
        section, _, field = key.rpartition(".")
        tables.setdefault(section, {})[field] = value
    return {section: PeftConfig.model_validate(table) for section, table in tables.items()}


def read_scales(model: Model) -> FileScales:
    config = _config_beside(model)
    stated = (model.metadata.get(key, "None") for key in _HEADER_ALPHAS)
    alpha = next((text for text in stated if text not in {"", "None"}), None)
    try:
        if config:
            sections = {"": PeftConfig.model_validate(parse_json(read_text(config)))}
        else:
            sections = _header_sections(model.metadata.get(HEADER_KEY, "{}"))
        number = None if alpha is None else TypeAdapter(_Alpha).validate_python(alpha)
    except ValueError as error:
        raise _unreadable(config or model.path, explain_invalid(error)) from error
    return FileScales(model.path, config, sections, number)
