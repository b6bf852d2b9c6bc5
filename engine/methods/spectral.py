"""The `spectral` method: merging LoRAs by the singular vectors of their weight changes.

What several inputs share is averaged and what they do not is added, as in TSV-Merge (arXiv
2412.00081). The sum is then brought to the size of one input, mostly at the cost of each input's
strongest components. docs/quality.md has the formula. Beyond two Gram matrices and one product
with `up`, all of it is arithmetic on matrices of the summed rank.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from engine.numerics.arrays import F32, Doubles, Floats
from engine.numerics.truncation import finite_gram, gram_root

_FAINT = 1e-5  # of an input's energy: the direction of a weaker component is lost in rounding
_SMALL = 0.25  # of the largest input's size: a smaller one counts as less than a whole input
_RIDGE = 1e-5  # inputs that differ by less than this share of their energy count as copies
_SWEEPS = 20
K = dict(q=lambda s: 1 - s * s, t=1, pw=-0.5)


class _Spectrum(NamedTuple):
    """A change's SVD: U = `up @ to_left`, and V = `down.T @ to_right`."""

    values: Doubles
    clear: Doubles  # 1 for each component whose vectors are known, and 0 for a faint one
    to_left: Floats
    to_right: Floats


def _spectrum(up_gram: Floats, down_gram: Floats) -> _Spectrum:
    root = gram_root(down_gram)
    energies, vectors = np.linalg.eigh(root.T @ up_gram @ root)
    noise = _FAINT * (up_gram.diagonal().astype(np.float64) @ down_gram.diagonal())
    values = np.sqrt(np.maximum(energies, noise))
    to_left, to_right = root @ vectors / values, np.linalg.solve(root.T, vectors)
    return _Spectrum(values, 1.0 * (energies > noise), to_left.astype(F32), to_right.astype(F32))


def _between(blocks: Sequence[Floats], matrix: Floats, spans: Sequence[slice]) -> Floats:
    return matrix
