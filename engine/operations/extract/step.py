"""Making one layer of an extracted LoRA."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine.execution.plan import Unit
from engine.execution.workspace import Workspace, overflow_error
from engine.files.header import StoredTensor, TensorSpec
from engine.methods.statistics import Energy
from engine.numerics.rows import SavedDtypeOverflowError
from engine.numerics.truncation import Truncated, truncate_matrix
from engine.operations.extract.differences import Difference, read_stacked, stacked_shape
from engine.operations.lora_files import OutputLayer


@dataclass(slots=True, eq=False)
class ExtractLayer:
    """A `Step` of one unit, which holds the layer's whole difference in FP32."""

    output: OutputLayer
    parts: Sequence[Difference]
    turned: bool = False  # the model stores it as inputs x outputs
    share: float | None = None  # of the energy, from which its rank follows
    most_rank: int = 0
    energy: Energy | None = None  # of a pair, once it is written

    @property
    def name(self) -> str:
        return self.output.up.name

    @property
    def reads(self) -> Iterator[StoredTensor]:
        for part in self.parts:
            yield from (part.tuned, part.base)

    @property
    def working_bytes(self) -> int:
        """The difference and, where the rank may be high, its Gram matrix and eigenvectors."""
        rows, *rest = stacked_shape(self.parts)
        columns = math.prod(rest)
        width = min(rows, columns, 4 * self.most_rank)
        return 4 * rows * columns + 8 * width * (rows + columns) + 32 * width**2

    def units(self, _: int) -> Iterator[Unit]:
        yield self._run

    def settle_rank(self, space: Workspace) -> None:
        """Give the output the rank that `share` needs. Running finds the same factors again."""
        up, down = self.output.up, self.output.down
        if down:
            rank = len(self._truncate(space).down)
            self.output.down = TensorSpec(down.name, down.dtype, (rank, *down.shape[1:]))
            self.output.up = TensorSpec(up.name, up.dtype, (up.shape[0], rank, *up.shape[2:]))

    def _truncate(self, space: Workspace) -> Truncated:
        matrix = read_stacked(self.parts, space)
        try:
            cut = truncate_matrix(matrix, self.most_rank, self.share)
        except SavedDtypeOverflowError:
            raise overflow_error(self.output.up) from None
        return cut._replace(up=cut.down.T, down=cut.up.T) if self.turned else cut

    def _run(self, space: Workspace) -> None:
        if not self.output.down:
            space.store(self.output.up, 0, read_stacked(self.parts, space))
            return
        cut = self._truncate(space)
        self.output.write(space, cut.up, np.ascontiguousarray(cut.down))
        self.energy = cut.kept, cut.total
