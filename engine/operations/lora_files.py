"""Writing a LoRA under any naming: its layers, its alphas and its PEFT configuration."""

import json
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Literal

import numpy as np

from engine.errors import StudioError, writing
from engine.execution.plan import Constant, OutputFile
from engine.execution.workspace import Workspace
from engine.families.tables import Family
from engine.files.header import TensorSpec
from engine.files.names import is_safetensors
from engine.lora.adapter import Adapter
from engine.lora.naming import KOHYA_DOWN, PEFT_PREFIX, Naming, Style
from engine.lora.scales import CONFIG_NAME, PEFT_WEIGHTS
from engine.numerics.arrays import F32, Floats
from engine.operations.inputs import Opened
from engine.operations.outputs import Layout, file_path, user_path, wants_folder, weights_file
from engine.recipes import Record

Names = Style | Literal["auto"]

# The rest of Model A's configuration picks layers, or would change the base model on loading.
_KEPT_FIELDS = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "fan_in_fan_out"),
    *("bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
}


@dataclass(slots=True, eq=False)
class OutputLayer:
    """The tensors of one layer of the result: a pair or, with no `down`, a direct delta."""

    root: str
    up: TensorSpec
    down: TensorSpec | None = None
    gain: float = 1  # on `up`, to make up for an alpha that is not its rank

    @property
    def rank(self) -> int:
        return self.down.shape[0] if self.down else 0

    @property
    def tensors(self) -> list[TensorSpec]:
        return [self.down, self.up] if self.down else [self.up]

    def write(self, space: Workspace, up: Floats, down: Floats) -> None:
        """Write the delta `up @ down`. A direct one is `up` alone."""
        from engine.numerics.conversion import transpose  # planning needs no Numba

        if self.down:
            space.store(self.down, 0, down)
        if self.gain != 1:
            up = up * self.gain
        if up.flags.fnc:  # a transposed view, which NumPy is slow to copy
            turned = space.buffer("turned", up.shape, F32)
            transpose(up.T, turned)
            up = turned
        space.store(self.up, 0, np.ascontiguousarray(up))


def alpha_tensor(root: str, alpha: float) -> tuple[TensorSpec, Constant]:
    """A layer's alpha, and the step that writes it."""
    name = f"{root}.alpha"
    return TensorSpec(name, "F32", ()), Constant(name, struct.pack("<f", alpha))


def _is_peft_weights(output: str) -> bool:
    return not wants_folder(output) and file_path(output).name.lower() == PEFT_WEIGHTS


def _single_file(output: str, anchor: Adapter | None) -> str:
    """In a folder, the result takes the name that Model A has in its own."""
    if anchor and anchor.model.folder and wants_folder(output) and not anchor.scales.config_path:
        return str(Path(output) / anchor.model.components[0].file_name)
    return output


def asked_style(output: str, names: Names, anchor: Adapter | None = None) -> Style | None:
    """With `auto`, a folder loads as Model A does, and PEFT's file name means PEFT's names."""
    file = _single_file(output, anchor)
    if _is_peft_weights(file):
        if names in {"auto", "peft"}:
            return "peft"
        raise StudioError(
            f"{file_path(file)}: loaders scale a file of this name by the {CONFIG_NAME} beside "
            f"it, so it cannot have {names} names. Choose another file name, or use "
            "--names peft."
        )
    if names != "auto":
        return names
    if anchor and wants_folder(output):
        if anchor.scales.config_path:
            return "peft"
        prefix = anchor.entries[0].root.prefix
        if anchor.model.folder and prefix in {"unet.", "transformer.", "text_encoder."}:
            return "diffusers"
    return None


def _alphas(layers: Sequence[OutputLayer], family: Family | None) -> dict[TensorSpec, Constant]:
    """Give each layer under kohya's names an alpha, which kohya's loaders need, and set its gain.

    It is the layer's rank or, where the family needs one alpha throughout, the commonest rank."""
    layers = [layer for layer in layers if layer.down and layer.down.name.endswith(KOHYA_DOWN)]
    common = None
    if layers and family and family.one_alpha:
        common = mode(layer.rank for layer in layers)
    for layer in layers:
        layer.gain = layer.rank / (common or layer.rank)
    return dict(alpha_tensor(layer.root, common or layer.rank) for layer in layers)


def _peft_config(layers: Sequence[OutputLayer], anchor: Adapter | None) -> bytes:
    """The settings under which layers of every rank load at scale 1."""
    ranks = {re.escape(x.root.removeprefix(PEFT_PREFIX)): x.rank for x in layers if x.down}
    usual = mode(ranks.values())
    # PEFT matches a plain name against the ends of all names, and proj_out is the end of many.
    exceptions = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    stated = anchor.scales.sections.get("") if anchor else None
    config = (stated.model_dump(include=_KEPT_FIELDS) if stated else {}) | {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": exceptions,
        "alpha_pattern": exceptions,
        "target_modules": "|".join(ranks),
        "use_rslora": False,
        "lora_bias": len(ranks) < len(layers),
    }
    return json.dumps(config, indent=2, sort_keys=True).encode()


def _peft_folder(output: str) -> Path:
    path = user_path(output)
    if _is_peft_weights(output):
        return path.parent
    if is_safetensors(path):
        raise StudioError(
            f"{path}: a PEFT adapter is a folder, with its configuration. "
            f"Use -o {path.with_suffix('')}/"
        )
    return path


def lora_files(
    opened: Opened,
    naming: Naming,
    layers: Sequence[OutputLayer],
    record: Record,
    others: Sequence[TensorSpec] = (),
) -> Layout:
    """The files for `layers` and any `others` tensors, with the steps that write the alphas."""
    output, anchor = opened.request.output, naming.anchor
    alphas = _alphas(layers, naming.family)
    tensors = [*(tensor for layer in layers for tensor in layer.tensors), *others, *alphas]
    if naming.style == "peft":
        if not any(layer.down for layer in layers):
            raise StudioError(f"{output}: no pair is left for a PEFT adapter. Narrow the patterns.")
        path, text = _peft_folder(output), _peft_config(layers, anchor)
        with writing(path):
            holds_model = (path / "config.json").exists()
        if holds_model:
            raise StudioError(
                f"{path}: holds a model (config.json), and loaders would apply an adapter beside "
                "it to that model. Choose a new folder."
            )
        weights = weights_file(
            opened, path / PEFT_WEIGHTS, tensors, record, title=path.resolve().name
        )
        files = [weights, OutputFile(path / CONFIG_NAME, len(text), text)]
    else:
        if anchor and anchor.scales.config_path and opened.request.options()["names"] == "auto":
            opened.warnings.append(
                f"{anchor.model.name} is a PEFT adapter, but PEFT does not load a single file. "
                "For PEFT, write a folder: --names peft -o FOLDER/"
            )
        path = file_path(_single_file(output, anchor))
        files = [weights_file(opened, path, tensors, record)]
    return Layout(path, files, list(alphas.values()))
