"""Opening a merge's inputs, and what every planner derives from them and the request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from engine.errors import StudioError
from engine.execution.plan import RunOptions
from engine.families.kinds import Identity, identify
from engine.files.header import TensorSpec
from engine.files.model import SHARD, Model, open_model
from engine.files.quantisation import dequantized, guard_quantisation
from engine.methods.cwb.settings import Menu, Settings, find_preset
from engine.operations.filters import Filters
from engine.operations.record import Record
from engine.operations.request import MergeRequest
from engine.operations.strengths import Strengths

_SAVE_DTYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
_REMEDY = "Merge the FP16, BF16 or FP32 version or, for FP8, add --dequantize"


@dataclass(frozen=True, eq=False)
class Input:
    """A model that takes part in a merge."""

    letter: str
    model: Model
    identity: Identity
    prior: float


class Merge:
    """A request with its inputs open. Planners add to `warnings`."""

    def __init__(self, request: MergeRequest) -> None:
        self.request, self.opened = request, time.perf_counter()
        self.filters = Filters(exclude=request.exclude, discard=request.discard, glob=request.glob)
        self.options = RunOptions(
            "cuda" if request.device == "cuda" else "cpu",
            request.lazy_load,
            request.force_clear_cache,
        )
        self.warnings: list[str] = []
        self.models = [open_model(path) for path in request.inputs]
        self.protected = list(request.inputs)  # from being overwritten
        for model in self.models:
            self.protected += [
                *(header.path for header in model.headers),
                *model.side_files().values(),
            ]
        priors = request.weight or [1.0] * len(self.models)
        self.strengths = Strengths(request, ascii_uppercase[: len(priors)], glob=request.glob)
        self.inputs: list[Input] = []
        for letter, model, prior in zip(ascii_uppercase, self.models, priors, strict=False):
            if prior and self.strengths.acts(letter):
                model = self._admit(model)  # noqa: PLW2901
                self.inputs.append(Input(letter, model, identify(model), prior))
            else:
                what = "strength" if prior else "weight"
                self.warnings.append(f"{model.name} has {what} 0, and takes no part.")
        if not self.inputs:
            raise StudioError("Every input has weight 0 or strength 0. Raise one of them.")

    @property
    def names(self) -> list[str]:
        return [source.model.name for source in self.inputs]

    def choose_settings(self, menu: Menu) -> tuple[str | None, Settings]:
        """The preset's name, unless a configuration replaces it, and the settings in force."""
        preset, settings = find_preset(menu, self.request.preset)
        if self.request.config is None:
            return preset, settings
        if self.request.preset:
            self.warnings.append(f"The configuration replaces the preset {preset}.")
        return None, self.request.config

    def saved_dtype(self, sources: Sequence[TensorSpec]) -> str:
        """The dtype of what is blended from `sources`, the first of which is the anchor."""
        wanted = _SAVE_DTYPES.get(self.request.save_dtype, sources[0].dtype)
        if self.request.override_dtype or wanted == "F64":
            return wanted
        return "F32" if any(source.dtype in {"F32", "F64"} for source in sources) else wanted

    def record(self, operation: str, settings: Settings | None, **options: object) -> Record:
        """The record of this merge. `options` are whatever else shaped it."""
        request = self.request
        shared = {"save_dtype", "override_dtype", "lazy_load", "force_clear_cache"}
        options = {"include_1d_diffs": False, **options, **request.model_dump(include=shared)}
        options |= {"mismatch_mode": request.mismatch, "process_device": self.options.device}
        if request.dequantize:
            options["dequantize"] = True
        if request.weight:
            options["weights"] = [source.prior for source in self.inputs]
        filters = {
            "exclude_patterns": request.exclude,
            "discard_patterns": request.discard,
            "glob_patterns": request.glob,
        }
        return Record(
            operation=operation,
            source_models=self.names,
            effective_cwb_settings=settings,
            merge_options=options,
            filters=filters if request.exclude or request.discard else None,
        )

    def _admit(self, model: Model) -> Model:
        if not model.tensors:
            raise StudioError(f"{model.path}: holds no tensors. Download or save it again.")
        shard = None if model.folder else SHARD.search(model.path.name)
        if shard and int(shard[2]) > 1 and not self.request.force:
            raise StudioError(
                f"{model.path}: is one shard of {int(shard[2])}. Give its folder or its "
                ".index.json file, or add --force to merge this part alone."
            )
        if self.request.dequantize:
            model = dequantized(model)
        self.warnings += guard_quantisation(model, remedy=_REMEDY)
        return model
