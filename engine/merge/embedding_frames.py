"""Checking vision boundaries, or searching for them in older exports."""

from dataclasses import dataclass

from engine.cwb.arrays import Floats
from engine.cwb.boundaries import Boundary, outer_rows, search
from engine.errors import StudioError
from engine.files.header import StoredTensor
from engine.files.model import open_model
from engine.merge.embedding_inputs import check_embedding, check_width, read_rows
from engine.merge.request import CoalesceRequest

_PLAIN = "For a textual inversion, leave the boundary options out."


@dataclass(frozen=True)
class Frame:
    """The start and end rows that a result is written between, and the tensor they are from."""

    rows: Floats
    source: StoredTensor
    threshold: float
    searches: bool

    @classmethod
    def choose(cls, request: CoalesceRequest, anchor: StoredTensor, rows: Floats) -> "Frame":
        """From the clean reference if there is one, or else from the anchor and its `rows`."""
        if path := request.boundary_reference:
            check_embedding(model := open_model(path))
            only = len(model.tensors) == 1
            source = next(iter(model.tensors.values())) if only else model.tensors.get(anchor.name)
            if source is None:
                raise StudioError(
                    f"{path}: has no {anchor.name}. Choose an embedding for the same encoder."
                )
            check_width(source, anchor)
            anchor, rows = source, read_rows(model, source)
        _check_length(anchor, rows)
        return cls(rows[[0, -1]], anchor, request.boundary_threshold, searches=path is not None)

    def locate(self, tensor: StoredTensor, rows: Floats) -> Boundary:
        """Find an input's boundaries. Whatever is in doubt is an error, never a guess."""
        _check_length(tensor, rows)
        found, rival = (
            search(rows, self.rows, self.threshold)
            if self.searches
            else (outer_rows(rows, self.rows), None)
        )
        against = f"against the first and last rows of {self.source.path.name}"
        if not found.reaches(self.threshold):
            remedy = (
                "Check that both are for one encoder, or lower --boundary-threshold."
                if self.searches
                else "If it has extra rows around them, give a clean --boundary-reference."
            )
            raise StudioError(
                f"{tensor.path}: has no vision boundaries: {'at best, ' * self.searches}{found} "
                f"{against}, and both must reach {self.threshold:g}. {remedy} {_PLAIN}"
            )
        if rival:
            raise StudioError(
                f"{tensor.path}: its vision boundaries are ambiguous: {found}, and {rival}, "
                f"{against}. Export it again with one image, or raise --boundary-threshold."
            )
        if found.end - found.start < 2:
            raise StudioError(
                f"{tensor.path}: has no rows between its boundaries ({found}). Export it again."
            )
        return found


def _check_length(tensor: StoredTensor, rows: Floats) -> None:
    if len(rows) < 2:
        raise StudioError(f"{tensor.path}: has one row, too few for vision boundaries. {_PLAIN}")
