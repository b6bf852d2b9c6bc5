"""Several plans over the same inputs as one plan, which reads them once."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from engine.execution.plan import OutputFile, Plan, R, Step, Unit
from engine.execution.workspace import Workspace
from engine.files.header import StoredTensor
from engine.files.publish import Destination


class InOrder(ABC):
    """A `Step` whose units must run one after another, on one thread."""

    @abstractmethod
    def units(self, tile_bytes: int, /) -> Iterator[Unit]: ...


@dataclass(slots=True)
class _Turns:
    """A `Unit` that runs the plans' units in turn, while their tile is in the thread's buffers."""

    waiting: deque[tuple[str, Unit]]  # each with the prefix of its plan's outputs
    written_bytes: int = 0  # by those that have finished

    def __call__(self, space: Workspace) -> None:
        # A rerun on the CPU starts at the unit that failed, as the others have noted statistics.
        start = space.written_bytes
        space.written_bytes += self.written_bytes
        while self.waiting:
            space.output_prefix, unit = self.waiting[0]
            unit(space)
            self.waiting.popleft()
            self.written_bytes = space.written_bytes - start


@dataclass(frozen=True, slots=True)
class _Layer:
    """A `Step` that is made of each plan's step for one layer."""

    name: str
    steps: list[tuple[str, Step]]

    @property
    def reads(self) -> Iterable[StoredTensor | None]:
        tensors: list[StoredTensor | None] = []
        for _, step in self.steps:
            tensors += [tensor for tensor in step.reads if tensor not in tensors]
        return tensors

    def units(self, tile_bytes: int) -> Iterator[Unit]:
        prefixes = [prefix for prefix, _ in self.steps]
        rounds = (
            [(prefix, unit) for prefix, unit in zip(prefixes, units, strict=True) if unit]
            for units in zip_longest(*(step.units(tile_bytes) for _, step in self.steps))
        )
        if any(isinstance(step, InOrder) for _, step in self.steps):
            yield _Turns(deque(chain.from_iterable(rounds)))
        else:
            yield from (_Turns(deque(turns)) for turns in rounds)


def together(plans: Sequence[Plan[Any]], folder: Path, report: Callable[[], R]) -> Plan[R]:
    """One plan that writes the files of all `plans`, and publishes them as `folder`."""
    files: list[OutputFile] = []
    steps: dict[str, list[tuple[str, Step]]] = defaultdict(list)
    for number, plan in enumerate(plans):
        prefix = f"{number}:"
        for file in plan.files:
            offsets = {prefix + name: offset for name, offset in file.offsets.items()}
            files.append(replace(file, offsets=offsets))
        for step in plan.steps:
            steps[step.name].append((prefix, step))
    sizes = {file.path: file.size_bytes for file in files}
    inputs = {path for plan in plans for path in plan.destination.inputs}
    destination = Destination(folder, sizes, plans[0].destination.overwrite, inputs)
    destination.check()
    return Plan(
        {path: stamp for plan in plans for path, stamp in plan.sources.items()},
        files,
        destination,
        [_Layer(name, own) for name, own in steps.items()],
        min((plan.options for plan in plans), key=lambda options: options.max_threads),
        report,
        sum(plan.planning_s for plan in plans),
    )
