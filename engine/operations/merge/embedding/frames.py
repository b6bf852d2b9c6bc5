"""Checking vision boundaries, or searching for them in older exports."""

from dataclasses import dataclass

from engine.errors import StudioError
from engine.files.header import StoredTensor
from engine.files.model import Model, open_model
from engine.methods.cwb.boundaries import Boundary, outer_rows, search
from engine.methods.cwb.limits import Coalescing
from engine.numerics.arrays import Floats, Stored, decode
from engine.operations.merge.embedding.inputs import check_width, list_sequences, read_stored

_PLAIN = "For a textual inversion, leave the boundary options out."


@dataclass(frozen=True)
class Frame:
    """The start and end rows that a result is written between, and the tensor they are from."""

    stored: Stored
    source: StoredTensor
    threshold: float
    searches: bool

    @classmethod
    def choose(cls, request: Coalescing, model: Model, anchor: StoredTensor) -> "Frame":
        """From the clean reference if there is one, or else from the `anchor` in `model`."""
        path = request.boundary_reference
        if path:
            model = open_model(path)
            tensors = list_sequences(model)
            source = next(iter(tensors.values())) if len(tensors) == 1 else tensors.get(anchor.name)
            if source is None:
                raise StudioError(
                    f"{path}: has no {anchor.name}. Choose an embedding for the same encoder."
                )
            check_width(source, anchor)
            anchor = source
        rows = read_stored(model, anchor)
        _check_length(anchor, rows)
        return cls(rows[[0, -1]], anchor, request.boundary_threshold, searches=path is not None)

    @property
    def rows(self) -> Floats:
        return decode(self.stored)

    def locate(self, tensor: StoredTensor, rows: Floats) -> Boundary:
        """Find an input's boundaries. Whatever is in doubt is an error, never a guess."""
        _check_length(tensor, rows)
        if self.searches:
            found, rival = search(rows, self.rows, self.threshold)
            scores = f"at best, {found}"
            remedy = "Check that both are for one encoder, or lower --boundary-threshold."
        else:
            found, rival = outer_rows(rows, self.rows), None
            scores = str(found)
            remedy = "If it has extra rows around them, give a clean --boundary-reference."
        against = f"against the first and last rows of {self.source.path.name}"
        if not found.reaches(self.threshold):
            raise StudioError(
                f"{tensor.path}: has no vision boundaries: {scores} {against}, and both must reach "
                f"{self.threshold:g}. {remedy} {_PLAIN}"
            )
        if rival:
            alike = rival.reaches(min(found.start_cosine, found.end_cosine))
            stricter = "" if alike else ", or raise --boundary-threshold"
            raise StudioError(
                f"{tensor.path}: its vision boundaries are ambiguous: {found}, and {rival}, "
                f"{against}. Export it again with one image{stricter}."
            )
        if found.end - found.start < 2:
            raise StudioError(
                f"{tensor.path}: has no rows between its boundaries ({found}). Export it again."
            )
        return found


def _check_length(tensor: StoredTensor, rows: Stored) -> None:
    if len(rows) < 2:
        raise StudioError(f"{tensor.path}: has one row, too few for vision boundaries. {_PLAIN}")
