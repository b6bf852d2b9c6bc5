"""Merges of one tensor at several ratios, by a method that first measures all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from engine.execution.plan import Plan, R, Step, Unit
from engine.execution.together import InOrder
from engine.execution.workspace import Workspace
from engine.files.header import StoredTensor
from engine.operations.merge.dense.step import MergeTensor, Span


@dataclass(frozen=True)
class _TileByTile(InOrder):
    """`step` with a unit for each tile. The first to need a measurement makes it for all."""

    step: MergeTensor
    measured: dict[object, object]

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def reads(self) -> list[StoredTensor]:
        return self.step.reads

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        step = self.step
        weights = step.weights if step.method.measures_by_weight else len(step.weights)
        key = step.name, tuple(tensor.path for tensor in step.reads), weights
        spans, most = step.tiling(tile_bytes)
        return (partial(self._run, key, span, most) for span in spans)

    def _run(self, key: object, span: Span, most: int, space: Workspace) -> None:
        if key not in self.measured:
            self.measured[key] = self.step.measure(space)
        self.step.mix_tiles([span], most, self.measured[key], space)


def sharing_measurements(plans: Sequence[Plan[R]]) -> list[Plan[R]]:
    """The plans, changed so that `together` can have them take turns on measured tensors too."""
    measured: dict[object, object] = {}

    def share(step: Step) -> Step:
        if type(step) is MergeTensor and step.method.measures:  # a subclass has its own tiles
            return _TileByTile(step, measured)
        return step

    return [replace(plan, steps=list(map(share, plan.steps))) for plan in plans]
