"""The files of a merged LoRA, with the configuration that keeps its strength right."""

import json
import re
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Literal

from engine.errors import StudioError
from engine.execution.plan import Constant, OutputFile
from engine.families.tables import Family
from engine.files.header import StoredTensor, TensorSpec
from engine.files.names import is_safetensors
from engine.lora.adapter import Adapter
from engine.lora.loaders import most_loaded
from engine.lora.naming import KOHYA_DOWN, PEFT_PREFIX, Naming, Style
from engine.lora.scales import CONFIG_NAME, PEFT_WEIGHTS
from engine.operations.merge.context import Merge
from engine.operations.merge.lora.pieces import Providers
from engine.operations.merge.lora.step import LoraLayer
from engine.operations.outputs import (
    Layout,
    file_path,
    user_path,
    wants_folder,
    weights_file,
)
from engine.recipes import Record

Names = Style | Literal["auto"]

# The rest of Model A's configuration picks layers, or would change the base model on loading.
_KEPT_FIELDS = {
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "fan_in_fan_out"),
    *("bias", "modules_to_save", "trainable_token_indices", "layer_replication"),
}


def _is_peft_weights(output: str) -> bool:
    return not wants_folder(output) and file_path(output).name.lower() == PEFT_WEIGHTS


def _single_file(output: str, anchor: Adapter) -> str:
    """In a folder, the result takes the name that Model A has in its own."""
    if anchor.model.folder and wants_folder(output) and not anchor.scales.config_path:
        return str(Path(output) / anchor.model.components[0].file_name)
    return output


def asked_style(output: str, names: Names, anchor: Adapter) -> Style | None:
    """With `auto`, a folder loads as Model A does, and PEFT's file name means PEFT's names."""
    if _is_peft_weights(file := _single_file(output, anchor)):
        if names in {"auto", "peft"}:
            return "peft"
        raise StudioError(
            f"{file_path(file)}: loaders scale a file of this name by the {CONFIG_NAME} beside "
            f"it, so it cannot have {names} names. Choose another file name, or use "
            "--names peft."
        )
    if names != "auto":
        return names
    if wants_folder(output):
        if anchor.scales.config_path:
            return "peft"
        prefix = anchor.entries[0].root.prefix
        if anchor.model.folder and prefix in {"unet.", "transformer.", "text_encoder."}:
            return "diffusers"
    return None


def choose_naming(
    merge: Merge,
    style: Style | None,
    adapters: Sequence[Adapter],
    family: Family | None,
    union: Sequence[Providers],
) -> Naming:
    """The names that were asked for, or else those that load in most programs."""
    naming = Naming(style or "comfy", family, adapters[0], merge.force)
    if style or not family:
        return naming

    def is_kept(tensors: Sequence[StoredTensor]) -> bool:
        return merge.filters.verdict([tensor.name for tensor in tensors]) != "discard"

    layers = [[s for group in providers.values() for s in group] for providers in union]
    layers = [group for group in layers if is_kept([t for s in group for t in s.entry.tensors])]
    strays = [tensor.name for adapter in adapters for tensor in adapter.strays if is_kept([tensor])]
    return replace(naming, style=most_loaded(naming, layers, strays))


def add_alphas(layers: Sequence[LoraLayer], family: Family | None) -> dict[TensorSpec, Constant]:
    """Give each layer under kohya's names an alpha, which kohya's loaders need, and list them.

    It is the layer's rank or, where the family needs one alpha throughout, the commonest rank."""
    outputs = [
        output
        for layer in layers
        for output in layer.outputs
        if output.down and output.down.name.endswith(KOHYA_DOWN)
    ]
    common = mode(o.rank for o in outputs) if outputs and family and family.one_alpha else None
    alphas = {}
    for output in outputs:
        name, alpha = f"{output.root}.alpha", common or output.rank
        output.gain = output.rank / alpha
        alphas[TensorSpec(name, "F32", ())] = Constant(name, struct.pack("<f", alpha))
    return alphas


def _peft_config(layers: Sequence[LoraLayer], anchor: Adapter) -> bytes:
    """The settings under which layers of every rank load at scale 1."""
    outputs = [output for layer in layers for output in layer.outputs]
    ranks = {re.escape(o.root.removeprefix(PEFT_PREFIX)): o.form.rank for o in outputs if o.down}
    usual = Counter(ranks.values()).most_common(1)[0][0]
    # PEFT matches a plain name against the ends of all names, and proj_out is the end of many.
    exceptions = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    stated = anchor.scales.sections.get("")
    config = (stated.model_dump(include=_KEPT_FIELDS) if stated else {}) | {
        "peft_type": "LORA",
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": exceptions,
        "alpha_pattern": exceptions,
        "target_modules": "|".join(ranks),
        "use_rslora": False,
        "lora_bias": len(ranks) < len(outputs),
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
    merge: Merge,
    naming: Naming,
    tensors: Sequence[TensorSpec],
    layers: Sequence[LoraLayer],
    record: Record,
) -> Layout:
    output = merge.opened.request.output
    if naming.style == "peft":
        folder, text = _peft_folder(output), _peft_config(layers, naming.anchor)
        weights = weights_file(
            merge.opened, folder / PEFT_WEIGHTS, tensors, record, title=folder.resolve().name
        )
        return Layout(folder, [weights, OutputFile(folder / CONFIG_NAME, len(text), text)])
    if naming.anchor.scales.config_path and merge.opened.request.options()["names"] == "auto":
        merge.warnings.append(
            f"{naming.anchor.model.name} is a PEFT adapter, but PEFT does not load a single file. "
            "For PEFT, write a folder: --names peft -o FOLDER/"
        )
    path = file_path(_single_file(output, naming.anchor))
    return Layout(path, [weights_file(merge.opened, path, tensors, record)])
