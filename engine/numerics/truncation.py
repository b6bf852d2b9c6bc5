"""The best approximation of a delta at a lower rank."""

from typing import NamedTuple

import numpy as np

from engine.numerics.arrays import F32, Doubles, Floats, Stored
from engine.numerics.rows import SavedDtypeOverflowError

_ROUNDS = 6


class Truncated(NamedTuple):
    """The delta is `up @ down`, and both have equal shares of each component's size."""

    up: Floats
    down: Floats
    kept: float  # energies: sums of squares
    total: float


def finite_gram(rows: Stored) -> Stored:
    """The dot product of each row with each. Raises if one overflows."""
    with np.errstate(over="ignore", invalid="ignore"):
        gram = rows @ rows.T
    if not np.isfinite(gram).all():
        raise SavedDtypeOverflowError
    return gram


def _leading(gram: Doubles, rank: int) -> tuple[Doubles, Doubles, float]:
    """The largest eigenvectors, the square root of each one's singular value, and their energy."""
    energies, vectors = np.linalg.eigh(gram)
    energies, vectors = np.maximum(energies[::-1][:rank], 0), vectors[:, ::-1][:, :rank]
    # The floor keeps a component that is only rounding from being scaled up.
    balance = np.maximum(energies, 1e-12 * energies[0] or 1) ** 0.25
    return vectors, balance, float(energies.sum())


def gram_root(gram: Stored) -> Doubles:
    """L with L L^T just above `gram`, so that it has an inverse even if rows are dependent or 0."""
    lengths = np.sqrt(gram.diagonal(), dtype=np.float64)
    lengths = np.where(lengths > 0, lengths, 1e-9 * lengths.max() or 1e-30)
    cosines, margin = gram / lengths / lengths[:, None], 8 * float(np.finfo(gram.dtype).eps)
    while True:
        try:
            root = np.linalg.cholesky(cosines + margin * np.eye(len(gram)))
        except np.linalg.LinAlgError:
            margin *= 10
        else:
            return np.asarray(lengths[:, None] * root, np.float64)


def truncate_pair(up: Stored, down: Stored, rank: int) -> Truncated:
    """Cut `up @ down` to a rank, from the factors' Gram matrices alone.

    The rows of L^-1 `down` are orthonormal, so the delta has the singular values of `up` L."""
    of_down, of_up = finite_gram(down), finite_gram(up.T)
    root = gram_root(of_down)
    core = root.T @ of_up @ root
    uncancelled = of_down.diagonal().astype(np.float64) @ of_up.diagonal()
    if core.trace() < 0.1 * uncancelled and up.dtype == F32:
        # The components nearly cancel, and the Grams' rounding would drown what is left.
        return truncate_pair(up.astype(np.float64), down.astype(np.float64), rank)
    vectors, balance, kept = _leading(core, rank)
    to_up, to_down = root @ vectors / balance, np.linalg.solve(root.T, vectors) * balance
    up, down = up @ to_up.astype(up.dtype), to_down.T.astype(down.dtype) @ down
    return Truncated(up.astype(F32, copy=False), down.astype(F32, copy=False), kept, core.trace())


def truncate_matrix(matrix: Floats, rank: int) -> Truncated:
    """Cut a matrix to a rank. Subspace iteration first narrows a large one to twice that."""
    wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if wide else matrix
    width, basis = 2 * rank + 32, None
    total = float(np.vecdot(matrix, matrix).sum(dtype=np.float64))
    if 2 * width < tall.shape[1]:
        basis = np.random.default_rng(0).standard_normal((tall.shape[1], width), np.float32)
        for _ in range(_ROUNDS):
            basis = np.linalg.qr(tall.T @ (tall @ basis))[0]
        tall = tall @ basis
    vectors, balance, kept = _leading(finite_gram(tall.T).astype(np.float64), rank)
    long, short = tall @ (vectors / balance).astype(F32), (vectors * balance).astype(F32)
    if basis is not None:
        short = basis @ short
    up, down = (short, long.T) if wide else (long, short.T)
    return Truncated(up, down, kept, total)
