"""A delta is the change that a LoRA makes to one weight. It is expanded a tile at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from engine.numerics.arrays import Floats, Integers
from engine.numerics.rows import MAX_TILE_ROWS

Span = slice | Integers

_TILE_VALUES = 1 << 19


@dataclass(frozen=True, slots=True)
class Factored:
    """The change `up @ down`."""

    up: Floats
    down: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def rows(self, span: Span) -> Floats:
        return self.up[span] @ self.down


@dataclass(frozen=True, slots=True)
class Computed:
    """Any other change. `rows` returns a new array."""

    shape: tuple[int, int]
    rows: Callable[[Span], Floats]


Delta = Factored | Computed


def tiles(shape: tuple[int, int]) -> Iterator[slice]:
    step = min(max(_TILE_VALUES // shape[1], 1), MAX_TILE_ROWS)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
