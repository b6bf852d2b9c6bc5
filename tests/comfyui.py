"""ComfyUI's own tables of what it loads, and a LoRA applier that knows nothing but those."""

import json
import lzma
import math
import re
from functools import cache

import numpy as np

from tests.support import ROOT

FAMILIES = {
    "anima": "Anima",
    "chroma": "Flux",  # a LoRA of its blocks alone
    "flux": "Flux",
    "hidream": "HiDream-I1",
    "hunyuan": "HunyuanVideo",
    "hunyuan15": "HunyuanVideo 1.5",
    "klein4b": "Flux 2",
    "krea2": "Krea 2",
    "ltx2": "LTX-2",
    "lumina2": "Lumina 2",
    "qwen": "Qwen-Image",
    "sd15": "SD1.5",
    "sd35": "SD3",
    "sdxl": "SDXL",
    "wan": "Wan",
    "zimage": "Z-Image",
}
# Roots that cannot occur in a real file: another family's names, which ComfyUI maps all the same.
_FOREIGN = {
    "flux": r"to_qkv_mlp_proj",
    "chroma": r"to_qkv_mlp_proj",
    "klein4b": r"single_transformer_blocks.*@|linear1_qkv",
    "lumina2": r"@|to_out|norm_[qk]$|all_(x_embedder|final_layer)",
}
_PREFIX = re.compile(
    r"lora_(unet|transformer|prior_te|te\d?)_|lycoris_|text_encoders?(_2)?\.|"
    r"(diffusion_model|transformer|unet|base_model\.model)\.|"
)
_DOWN = re.compile(r"(.*)\.lora_(A|down)\.weight")


@cache
def table(model):
    return json.loads(lzma.decompress((ROOT / f"tests/data/comfyui/{model}.json.xz").read_bytes()))


def _shrunk(shape, divisor):
    """Widths keep their proportions. Odd sizes, such as a vocabulary's, only become small."""
    return tuple(n // divisor if n % divisor == 0 and n < 40_000 else min(n, 2) for n in shape)


@cache
def weights(model, *, tiny):
    """Each weight's shape, and the roots that reach it with their rows and whether swapped.

    A tiny model has narrow layers, and only the first two and the last of each stack of blocks."""
    entries = table(model)
    matrices = [
        item["shape"]
        for key, item in entries.items()
        if re.match(r"diffusion_model.*(block|layers)", key) and len(item["shape"]) == 2
    ]
    sides = [n for shape in matrices for n in shape if n >= 320]
    divisor = math.gcd(*sides) // 2 if tiny else 1
    found = {}
    for key, item in entries.items():
        if tiny and _is_inner_block(key, entries):
            continue
        roots = {}
        for text in item["roots"]:
            if not re.search(_FOREIGN.get(model, "^$"), text):
                root, _, span = text.rstrip("~").partition("@")
                _, first, count = (int(n) // divisor for n in (span or "0:0:0").split(":"))
                roots[root] = slice(first, first + count if span else None), text.endswith("~")
        found[key] = _shrunk(item["shape"], divisor) if tiny else tuple(item["shape"]), roots
    return found


def _is_inner_block(key, entries):
    match = re.search(r"(?<!put_)(?:blocks|layers|block|projection|experts)\.(\d+)\.", key)
    if not match or int(match[1]) < 2:
        return False
    return f"{key[: match.start(1)]}{int(match[1]) + 1}{key[match.end(1) :]}" in entries


def namings(model, *, tiny):
    """Every way to name all of a model's matrices: for each, the shape under each root.

    A naming takes, for each weight, its roots under one prefix. Where a prefix has several
    spellings for a weight, there is a naming with the first and one with the last."""
    found = {}
    for key, (shape, roots) in weights(model, tiny=tiny).items():
        if len(shape) < 2 or not key.startswith("diffusion_model."):
            continue
        spellings = {}
        for root, (rows, _) in roots.items():
            whole = root if rows.stop is None or root.endswith("_qkv") else "parts"
            sides = len(range(shape[0])[rows]), math.prod(shape[1:])
            spellings.setdefault(_PREFIX.match(root)[0], {}).setdefault(whole, {})[root] = sides
        for prefix, options in spellings.items():
            for end in (0, -1):
                found.setdefault((prefix, end), {}).update(list(options.values())[end])
    return {
        f"{prefix}{'' if end == 0 else 'last'}": layers
        for (prefix, end), layers in found.items()
        if end == 0 or layers != found[prefix, 0]
    }


def encoder_layers(model, choice):
    """The text encoders' matrices, each under one of its roots."""
    return {
        list(roots)[choice % len(roots)]: shape
        for key, (shape, roots) in weights(model, tiny=True).items()
        if len(shape) == 2 and roots and not key.startswith("diffusion_model.")
    }


def random_lora(layers, seed):
    """Flattened roots get kohya's suffixes and an alpha, as their trainers write them."""
    random, tensors = np.random.default_rng(seed), {}
    for root, (outputs, inputs) in layers.items():
        down, up = ("A", "B") if "." in root else ("down", "up")
        tensors[f"{root}.lora_{down}.weight"] = random.standard_normal((1, inputs), np.float32)
        tensors[f"{root}.lora_{up}.weight"] = random.standard_normal((outputs, 1), np.float32)
        if "." not in root:
            tensors[f"{root}.alpha"] = np.array(0.5, np.float32)
    return tensors


@cache
def _reach(model):
    return {
        root: (key, shape, *where)
        for key, (shape, roots) in weights(model, tiny=True).items()
        for root, where in roots.items()
    }


def apply(model, tensors):
    """The change to each weight of the tiny model. A key that ComfyUI would skip is an error."""
    changes, unread, replaced = {}, set(tensors), set()
    for match in filter(None, map(_DOWN.fullmatch, tensors)):
        root, up = match[1], f"{match[1]}.lora_{'B' if match[2] == 'A' else 'up'}.weight"
        key, shape, rows, swapped = _reach(model)[root]
        assert (key, rows.start, rows.stop) not in replaced, f"{root} overwrites another root"
        replaced.add((key, rows.start, rows.stop))
        rank = len(tensors[match[0]])
        change = tensors[up].reshape(-1, rank).astype(float) @ tensors[match[0]].reshape(rank, -1)
        change *= tensors.get(f"{root}.alpha", rank) / rank
        if swapped:
            change = np.roll(change, len(change) // 2, axis=0)
        changes.setdefault(key, np.zeros((shape[0], math.prod(shape[1:]))))[rows] += change
        unread -= {match[0], up, f"{root}.alpha"}
    assert not unread
    return changes
