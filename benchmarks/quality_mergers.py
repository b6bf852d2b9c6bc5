"""The mergers under comparison. Each gives its result at one input's rank, at the sum, or both."""

import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor

from benchmarks.quality_model import RANK, Factors, load_base, pair_up, read_factors
from engine.execution.executor import execute
from engine.operations.merge.planner import plan_merge
from engine.operations.merge.request import MergeRequest

Size = Literal["equal", "full"]
Merged = dict[Size, Factors]

_DENSITY = 0.5  # of TIES and DARE


def _studio(inputs: Sequence[Path], scratch: Path, **options: Any) -> Factors:
    folder = scratch / "merged"
    request = {"inputs": inputs, "output": f"{folder}/", "names": "peft", **options}
    execute(plan_merge(MergeRequest.model_validate(request)))
    factors = {name: (a.clone(), b.clone()) for name, (a, b) in read_factors(folder).items()}
    shutil.rmtree(folder)
    return factors


def components(inputs: Sequence[Path], scratch: Path) -> Merged:
    return {"equal": _studio(inputs, scratch, method="components")}


def by_deltas(inputs: Sequence[Path], scratch: Path, **options: Any) -> Merged:
    """One of our methods that take `--rank`."""
    return {
        "equal": _studio(inputs, scratch, rank=RANK, **options),
        "full": _studio(inputs, scratch, **options),
    }


@cache
def _peft_base() -> Any:
    return load_base()


def peft(inputs: Sequence[Path], _: Path, combination: str, averaged: bool) -> Merged:
    """PEFT's own `add_weighted_adapter`."""
    names = [f"input{i}" for i in range(len(inputs))]
    model = PeftModel.from_pretrained(_peft_base(), inputs[0], names[0])
    for name, folder in zip(names[1:], inputs[1:], strict=True):
        model.load_adapter(folder, name)
    torch.manual_seed(0)  # for DARE
    model.add_weighted_adapter(
        names,
        [1 / len(inputs) if averaged else 1.0] * len(inputs),
        "merged",
        combination_type=combination,
        svd_rank=RANK * len(inputs),
        svd_full_matrices=False,
        density=_DENSITY,
    )
    factors = pair_up(
        get_peft_model_state_dict(model, adapter_name="merged", save_embedding_layers=False)
    )
    model.unload()
    vars(_peft_base()).pop("peft_config", None)
    if combination == "linear":
        return {"equal": factors}
    # PEFT slices a full SVD, so this is what a lower svd_rank gives.
    leading = {name: (a[:RANK], b[:, :RANK]) for name, (a, b) in factors.items()}
    return {"equal": leading, "full": factors}


def _svd(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and V of up @ down, without forming it."""
    (left, left_r), (right, right_r) = torch.linalg.qr(up), torch.linalg.qr(down.T)
    u, s, vh = torch.linalg.svd(left_r @ right_r.T)
    return left @ u, s, right @ vh.T


def _orthogonalised(columns: Sequence[Tensor]) -> Tensor:
    """The nearest matrix with orthonormal columns to these, side by side."""
    u, _, vh = torch.linalg.svd(torch.cat(list(columns), 1), full_matrices=False)
    nearest: Tensor = u @ vh
    return nearest


def tsv(inputs: Sequence[Path], _: Path, size: float) -> Merged:
    """TSV-Merge: all the inputs' singular vectors, made orthogonal, with their singular values.

    The method keeps 1/n of each layer's possible rank for each input, which holds a whole LoRA.
    At one input's rank, the largest singular values are kept. Its scale is `size` / sqrt(n).
    """
    scale = size / len(inputs) ** 0.5
    loras = [read_factors(folder) for folder in inputs]
    merged: Merged = {"equal": {}, "full": {}}
    for name in loras[0]:
        us, ss, vs = zip(*(_svd(*lora[name]) for lora in loras), strict=True)
        values = torch.cat(ss)
        down, up = _orthogonalised(vs).T, _orthogonalised(us) * values * scale
        largest = values.topk(RANK).indices
        merged["full"][name] = down, up
        merged["equal"][name] = down[largest], up[:, largest]
    return merged
