"""A delta is the change that a LoRA makes to one weight. It is expanded a tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations_with_replacement, pairwise

import numpy as np

from engine.numerics.arrays import Doubles, Floats, Integers
from engine.numerics.rows import MAX_TILE_ROWS

Span = slice | Integers

_TILE_VALUES = 1 << 19


@dataclass(frozen=True, slots=True)
class Factored:
    """The delta `up @ down`."""

    up: Floats
    down: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def rows(self, span: Span) -> Floats:
        return self.up[span] @ self.down


@dataclass(frozen=True, slots=True)
class Computed:
    """Any other delta. `rows` returns a new array."""

    shape: tuple[int, int]
    rows: Callable[[Span], Floats]


Delta = Factored | Computed


def tiles(shape: tuple[int, int]) -> Iterator[slice]:
    step = min(max(_TILE_VALUES // shape[1], 1), MAX_TILE_ROWS)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def rank_spans(ranks: Sequence[int]) -> list[slice]:
    """Where each pair's components are, when pairs of these ranks stand side by side."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(ranks, initial=0))]


def inner_products(deltas: Sequence[Delta]) -> Doubles:
    """The Frobenius inner product of each delta with each. Pairs are not expanded for it."""
    products = np.zeros((len(deltas), len(deltas)))
    pairs = [delta for delta in deltas if isinstance(delta, Factored)]
    if len(pairs) < len(deltas):
        for span in tiles(deltas[0].shape):
            rows = np.array([delta.rows(span).ravel() for delta in deltas])
            products += rows @ rows.T
        return products
    for (i, a), (j, b) in combinations_with_replacement(enumerate(pairs), 2):
        terms = (a.up.T @ b.up).astype(np.float64) * (a.down @ b.down.T)
        products[i, j] = products[j, i] = terms.sum()
    return products


def with_weighted_sum(products: Doubles, weights: Doubles) -> Doubles:
    """Extend the deltas' inner products by a last row and column for their weighted sum."""
    mixing = np.vstack([np.eye(len(weights)), weights])
    return np.asarray(mixing @ products @ mixing.T, np.float64)


def scale_result(products: Doubles, factor: float) -> None:
    """Update inner products in place, for a last delta that is multiplied by `factor`."""
    products[-1] *= factor
    products[:, -1] *= factor
