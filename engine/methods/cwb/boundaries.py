"""Finding the rows that mark the start and the end of a vision embedding."""

from dataclasses import dataclass

import numpy as np

from engine.methods.cwb.neighbours import IDENTICAL
from engine.methods.cwb.weights import MIN_NORM
from engine.numerics.arrays import Doubles, Floats

AMBIGUITY = 0.01  # in the sum of the two cosines


@dataclass(frozen=True)
class Boundary:
    """Two rows, and their cosines with the start and the end that are known."""

    start: int
    end: int
    start_cosine: float
    end_cosine: float

    @property
    def score(self) -> float:
        return self.start_cosine + self.end_cosine

    def reaches(self, threshold: float) -> bool:
        return min(self.start_cosine, self.end_cosine) >= threshold

    def __str__(self) -> str:
        scores = f"{self.start_cosine:.4f} and {self.end_cosine:.4f}"
        return f"rows {self.start} and {self.end} score {scores}"


def _cosines(rows: Floats, known: Floats) -> Doubles:
    """With the start and with the end. A row that is not finite resembles nothing."""
    outer = known[[0, -1]]
    # An encoder's outliers make float32 sums too coarse to tell that two rows are the same.
    with np.errstate(all="ignore"):
        ours, theirs = (
            np.maximum(np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)), MIN_NORM)
            for x in (outer, rows)
        )
        cosines = np.einsum("ik,jk->ij", outer, rows, dtype=np.float64) / np.outer(ours, theirs)
    return np.where(cosines >= IDENTICAL, 1, np.nan_to_num(cosines))


def outer_rows(rows: Floats, known: Floats) -> Boundary:
    """Compare the first and the last row with those of `known`."""
    return Boundary(0, len(rows) - 1, *_cosines(rows[[0, -1]], known).diagonal().tolist())


def _best_pair(starts: Doubles, ends: Doubles) -> Boundary | None:
    scores = np.maximum.accumulate(starts)[:-1] + ends[1:]
    if scores.max() == -np.inf:
        return None
    end = 1 + int(scores.argmax())
    start = int(starts[:end].argmax())
    return Boundary(start, end, float(starts[start]), float(ends[end]))


def search(rows: Floats, known: Floats, threshold: float) -> tuple[Boundary, Boundary | None]:
    """The best ordered pair of at least two rows, and a rival that leaves it in doubt."""
    cosines = _cosines(rows, known)
    best = _best_pair(*cosines) or outer_rows(rows, known)
    cosines[cosines < threshold] = -np.inf
    # Any other pair differs in its start or in its end.
    for side, row in enumerate((best.start, best.end)):
        without = cosines.copy()
        without[side, row] = -np.inf
        rival = _best_pair(*without)
        if rival and best.score - rival.score <= AMBIGUITY:
            return best, rival
    return best, None
