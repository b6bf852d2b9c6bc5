"""A VAE's tensors under keys that are the same in its original names and in diffusers'."""

import re
from dataclasses import replace

from engine.families.kinds import Identity
from engine.families.layout import Key, Place
from engine.families.tables import flatten, load_table
from engine.files.header import StoredTensor
from engine.files.model import Model

_PREFIX = re.compile(r"first_stage_model\.|vae[./]")
_LEVEL = re.compile(r"(?<=decoder\.up\.)\d+")


def locate_vae(model: Model, identity: Identity) -> dict[Key, Place]:
    """Like `locate_tensors`, for a VAE or for the one that a checkpoint bundles."""
    names = [name for name in model.tensors if identity.kind == "vae" or _PREFIX.match(name)]
    top = max((int(level) for name in names for level in _LEVEL.findall(name)), default=0)
    places = {}
    for name in names:
        inner = _LEVEL.sub(lambda level: str(top - int(level[0])), _PREFIX.sub("", name, count=1))
        layer, _, parameter = inner.rpartition(".")
        match = load_table("_vae").find(flatten(layer))
        if match:
            layer = match.layer.native
        rows = (*model.tensors[name].shape, 1)[0]
        places[Key("vae", f"{layer}.{parameter}", False, 0)] = Place(name, (0, rows))
    return places


def native_vae(model: Model, identity: Identity) -> dict[str, StoredTensor]:
    """A VAE's tensors under SD's original names, where attention is made of 1x1 convolutions."""
    places = locate_vae(model, identity)
    top = max((int(level) for key in places for level in _LEVEL.findall(key.layer)), default=0)
    tensors = {}
    for key, place in places.items():
        name = _LEVEL.sub(lambda level: str(top - int(level[0])), key.layer)
        if "quant_conv" in name:  # only Flux 2 has these within its encoder and decoder
            name = name.partition(".")[2]
        tensor = model.tensors[place.tensor]
        is_linear = ".attn_1." in name and len(tensor.shape) == 2
        tensors[name] = replace(tensor, shape=(*tensor.shape, 1, 1)) if is_linear else tensor
    return tensors
