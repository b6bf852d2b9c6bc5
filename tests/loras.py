"""Building LoRA files, and reading their weight changes back without the engine."""

import re

from tests.support import noise

AB = (".lora_A.weight", ".lora_B.weight")
KOHYA = (".lora_down.weight", ".lora_up.weight")


def pair(outputs=8, inputs=6, rank=2, seed=0):
    return noise(rank, inputs, seed=2 * seed), noise(outputs, rank, seed=2 * seed + 1)


def lora(layers, suffixes=AB):
    return {
        root + suffix: factor
        for root, factors in layers.items()
        for suffix, factor in zip(suffixes, factors, strict=True)
    }


def change(down, up):
    return up.flatten(1).double() @ down.flatten(1).double()


def changes(tensors):
    """Each root's weight change, as ComfyUI computes it."""
    found = {}
    for name, down in tensors.items():
        if match := re.fullmatch(r"(.*)\.lora_(A|down)\.weight", name):
            up = tensors[match[1] + (AB if match[2] == "A" else KOHYA)[1]]
            found[match[1]] = (
                change(down, up) * tensors.get(f"{match[1]}.alpha", len(down)) / len(down)
            )
    return found
