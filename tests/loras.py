"""Building LoRA files, and reading their weight changes back without the engine."""

import re

import torch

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


def _layer(root, shapes, alpha):
    parts = {name: noise(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    tensors = {f"{root}.{name}": value for name, value in parts.items()}
    return tensors | {f"{root}.alpha": torch.tensor(alpha)}, [v.double() for v in parts.values()]


def _loha(root):
    shapes = {f"hada_w{n}_{x}": s for n in "12" for x, s in (("a", (8, 2)), ("b", (2, 6)))}
    tensors, (a, b, c, d) = _layer(root, shapes, 3.0)
    return tensors, 1.5 * (a @ b) * (c @ d)


def _loha_tucker(root):
    halves = (("w#_a", (2, 8)), ("w#_b", (2, 3)), ("t#", (2, 2, 3, 3)))
    shapes = {f"hada_{name.replace('#', n)}": shape for n in "12" for name, shape in halves}
    tensors, parts = _layer(root, shapes, 1.0)
    first, second = (torch.einsum("ip,jr,ijkl->prkl", *parts[i : i + 3]) for i in (0, 3))
    return tensors, 0.5 * first * second


def _lokr(root):
    tensors, (first, second) = _layer(root, {"lokr_w1": (2, 3), "lokr_w2": (4, 2, 3, 3)}, 1e5)
    return tensors, torch.kron(first[:, :, None, None], second)


def _lokr_split(root):
    shapes = {"lokr_w1": (2, 2), "lokr_w2_a": (4, 2), "lokr_w2_b": (2, 3)}
    tensors, (first, a, b) = _layer(root, shapes, 1.0)
    return tensors, 0.5 * torch.kron(first, a @ b)


def _tucker(root):
    shapes = {"up": (8, 2, 1, 1), "mid": (2, 2, 3, 3), "down": (2, 3, 1, 1)}
    tensors, parts = _layer(root, {f"lora_{k}.weight": v for k, v in shapes.items()}, 4.0)
    return tensors, 2 * torch.einsum("pixy,ijkl,jrxy->prkl", *parts)


# Each makes a layer's tensors, and its change.
LYCORIS = {make.__name__[1:]: make for make in (_loha, _loha_tucker, _lokr, _lokr_split, _tucker)}
