"""The torch back end, for CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from engine.numerics.arrays import BF16, F16, Doubles, Floats, Integers, Stored
from engine.numerics.formulas import Formula


def as_tensor(stored: Stored) -> torch.Tensor:
    """View stored values as a tensor of their real dtype."""
    tensor = torch.from_numpy(stored)
    return tensor.view({BF16: torch.bfloat16, F16: torch.float16}.get(stored.dtype, tensor.dtype))


def gram(rows: Floats, *, device: str) -> Floats:
    matrix = torch.from_numpy(rows).to(device)
    return (matrix @ matrix.T).cpu().numpy()


@dataclass(frozen=True)
class TorchRows:
    """`Rows` on a torch device. The inputs are uploaded once, in their stored format."""

    values: Sequence[torch.Tensor]
    out: torch.Tensor
    rows: torch.Tensor | None = None

    @classmethod
    def upload(cls, inputs: Sequence[Stored], out: Stored, *, device: str) -> Self:
        return cls([as_tensor(array).to(device).float() for array in inputs], as_tensor(out))

    def run(
        self, formula: Formula, weights: Doubles | None = None, *, store: bool = False
    ) -> Doubles:
        shares: Sequence[torch.Tensor] = ()
        if weights is not None:
            shares = torch.from_numpy(weights).to(self.values[0]).unsqueeze(2).unbind(1)
        products = formula.apply(self.values, shares, self._store if store else lambda m: m)
        return torch.stack([(x * y).sum(1) for x, y in products], 1).cpu().double().numpy()

    def part(self, rows: Integers, inputs: Integers) -> "TorchRows":
        chosen = torch.from_numpy(rows)
        values = [self.values[i][chosen] for i in inputs]
        return TorchRows(values, self.out, chosen if self.rows is None else self.rows[chosen])

    def _store(self, result: torch.Tensor) -> torch.Tensor:
        stored = result.to(self.out.dtype)
        self.out[slice(None) if self.rows is None else self.rows] = stored.cpu()
        return stored.float()
