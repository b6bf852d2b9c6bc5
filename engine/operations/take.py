"""Taking a checkpoint's VAE or text encoders from other files."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from engine.errors import StudioError
from engine.families.kinds import DESCRIPTIONS
from engine.families.vae import native_vae
from engine.files.header import StoredTensor
from engine.files.source import LabelledLocation
from engine.operations.inputs import Input, Opened
from engine.operations.matching import find_weights
from engine.options import Options
from engine.units import format_shape, some_of

Tensors = dict[str, StoredTensor]

# What the names of a part's tensors start with. Each different start is one network.
_STARTS = {
    "vae": re.compile(r"first_stage_model\.|vae[./]"),
    "text-encoder": re.compile(
        r"conditioner\.embedders\.\d+\.|cond_stage_model\.|text_encoders\.\w+\.|text_encoder(_\d)?/"
    ),
}
_NO_WEIGHT = re.compile(r"(position_ids|logit_scale)$|(^|[./])(loss|model_ema)\.")
_BUNDLED = "model.diffusion_model."
_UNETS = ("SD1.5", "SD2", "SDXL")
_SHARED_LATENTS = ({"SD1.5", "SD2"}, {"Flux", "Chroma", "HiDream-I1", "Lumina 2", "Z-Image"})


class TakeOptions(Options):
    take: tuple[LabelledLocation, ...] = Field(
        (),
        description="vae=FILE or text-encoder=FILE: take that part from a checkpoint, or from a "
        "file of its own.",
    )

    @model_validator(mode="after")
    def _names_parts(self) -> Self:
        for item in self.take:
            if item.label not in _STARTS:
                raise ValueError(f"take vae=FILE or text-encoder=FILE, not {item.label}")
        return self


def _networks(source: Input, part: str) -> dict[str, list[str]]:
    """The names of the tensors of each VAE or text encoder that a model is, or bundles."""
    if source.identity.kind == part:
        return {"": list(source.model.tensors)}
    networks: dict[str, list[str]] = {}
    for name in source.model.tensors:
        if start := _STARTS[part].match(name):
            networks.setdefault(start[0], []).append(name)
    return networks


def _check_latents(anchor: Input, donor: Input) -> None:
    """The VAEs of SD1.5 and SDXL, or of SD3 and Flux, differ in nothing but their values."""
    ours, theirs = anchor.identity.table, donor.identity.table
    if ours is None or theirs is None or ours is theirs:
        return
    if not any({ours.name, theirs.name} <= group for group in _SHARED_LATENTS):
        raise StudioError(
            f"{donor.model.path}: is {theirs.name}, and its VAE may not decode the latents of "
            f"{ours.name}. Choose a VAE of that family, or add --force."
        )


def _replacement(
    opened: Opened, names: Collection[str], donor: Input, spare: Collection[str]
) -> Tensors:
    """One network of Model A, made of the donor's tensors. Empty if the donor has none of it."""
    anchor = opened.inputs[0]
    ours = anchor.model.tensors
    weights = [name for name in names if not _NO_WEIGHT.search(name)]
    found, _ = find_weights(anchor, weights, donor, spare)
    if not found:
        return {}
    for name, tensor in found.items():
        if tensor.shape != ours[name].shape:
            raise StudioError(
                f"{donor.model.path}: has {format_shape(tensor.shape)} in {tensor.name}, where "
                f"{anchor.model.name} has {format_shape(ours[name].shape)}. Choose a part for "
                "this model's family."
            )
    lacking = [name for name in weights if name not in found]
    needed = [name for name in lacking if "text_projection" not in name]
    if needed:
        raise StudioError(
            f"{donor.model.path}: lacks {some_of(needed)}, which {anchor.model.name} has. Choose "
            "a whole part for this model's family."
        )
    if lacking:
        opened.warnings.append(f"{donor.model.name} lacks {some_of(lacking)}, so Model A's stays.")
    return {name: ours[name] for name in names} | found


def _addition(anchor: Input, part: str, donor: Input, spare: Collection[str]) -> Tensors:
    """A part that Model A lacks, where it is known what loaders expect it to be called."""
    family, theirs = anchor.identity.family, donor.model.tensors
    if any(name.startswith(_BUNDLED) for name in anchor.model.tensors):
        if family and donor.identity.family == family and not donor.model.is_pipeline:
            return {name: theirs[name] for name in spare}
        if part == "vae" and family in _UNETS:
            native = native_vae(donor.model, donor.identity)
            entry = native.get("decoder.conv_in.weight")
            if entry and entry.shape[1:2] == (4,):
                return {f"first_stage_model.{name}": tensor for name, tensor in native.items()}
    raise StudioError(
        f"{anchor.model.path}: has no {part} that {donor.model.name} could replace. One can be "
        f"added to a model whose names start with {_BUNDLED}, from a checkpoint of its family."
    )


def _take(opened: Opened, part: str, donor: Input) -> Tensors:
    anchor = opened.inputs[0]
    if not anchor.identity.denoiser:
        raise StudioError(
            f"{anchor.model.path}: is {DESCRIPTIONS[anchor.identity.kind]}, and --take is for "
            "checkpoints. Leave that option out."
        )
    spare = [name for names in _networks(donor, part).values() for name in names]
    if not spare:
        raise StudioError(
            f"{donor.model.path}: is {DESCRIPTIONS[donor.identity.kind]} that has no {part}. "
            f"Choose a {part}, or a checkpoint that has one."
        )
    if part == "vae" and not opened.request.reading.force:
        _check_latents(anchor, donor)
    taken: Tensors = {}
    for names in _networks(anchor, part).values():
        taken |= _replacement(opened, names, donor, spare)
    return taken or _addition(anchor, part, donor, spare)


def _without(source: Input, starts: Collection[str]) -> Input:
    """An input without the networks whose names start so."""
    tensors = source.model.tensors
    gone = {tensor for name, tensor in tensors.items() if name.startswith(tuple(starts))}
    return replace(source, model=source.model.only(lambda tensor: tensor not in gone))


def take_parts(opened: Opened, options: TakeOptions) -> None:
    """Fill `opened.taken`, and remove what that replaces from the inputs."""
    taken = opened.taken
    starts: set[str] = set()
    for item in options.take:
        donor = opened.open_also(item.location, f"the {item.label}")
        tensors = _take(opened, item.label, donor)
        if twice := taken.keys() & tensors.keys():
            raise StudioError(
                f"{donor.model.path}: would replace what is taken from {taken[min(twice)][1]}. "
                "Take each part once."
            )
        taken |= {name: (tensor, donor.model.name) for name, tensor in tensors.items()}
        starts |= {start[0] for start in map(_STARTS[item.label].match, tensors) if start}
        if item.label == "vae":
            starts |= {"first_stage_model.", "vae.", "vae/"}
    if taken:
        opened.inputs[:] = [_without(source, starts) for source in opened.inputs]
