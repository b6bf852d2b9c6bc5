"""The best approximation of a delta at a lower rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.numerics.arrays import F32, Doubles, Floats, Stored
from engine.numerics.rows import SavedDtypeOverflowError

_LEAST_BLOCK = 16  # narrower products only wait for memory
_BLOCK_FOR_A_SHARE = 32
_TOLERANCE = 0.005  # the share of the kept energy that further blocks may still be expected to add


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


def _leading(gram: Doubles, rank: int, wanted: float = np.inf) -> tuple[Doubles, Doubles, float]:
    """The largest eigenvectors, the square root of each one's singular value, and their energy.

    There are `rank` of them, or fewer if those have the `wanted` energy."""
    energies, vectors = np.linalg.eigh(gram)
    rank = min(rank, rank_for(energies, wanted))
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


def rank_for(energies: Doubles, wanted: float) -> int:
    """How many of the largest `energies` add up to `wanted`. One more than all, if they do not."""
    return int(np.searchsorted(np.cumsum(np.sort(np.maximum(energies, 0))[::-1]), wanted)) + 1


def pair_energies(up: Floats, down: Floats) -> Doubles:
    """The squared singular values of `up @ down`."""
    root = gram_root(finite_gram(down.astype(np.float64)))
    return np.asarray(np.linalg.eigvalsh(root.T @ finite_gram(up.T.astype(np.float64)) @ root))


def _new_directions(block: Floats, basis: Floats) -> Floats:
    """Orthonormal rows for what `block` adds to the rows of `basis`, less mere rounding."""
    floor = 1e-12 * np.square(block, dtype=np.float64).sum(axis=1).max()
    for _ in range(2):  # the second time removes what the first has magnified
        rest = (block - (block @ basis.T) @ basis).astype(np.float64)
        energies, vectors = np.linalg.eigh(rest @ rest.T)
        real = energies > floor
        block, floor = ((vectors[:, real] / np.sqrt(energies[real])).T @ rest).astype(F32), 0.25
    return block


def _times(rows: Floats, matrix: Floats) -> Floats:
    """`rows @ matrix`, arranged so that BLAS reads the large matrix in the order it is stored."""
    if matrix.flags.c_contiguous:
        return rows @ matrix
    return (matrix.T @ np.ascontiguousarray(rows.T)).T


def _has_settled(kept: Sequence[float]) -> bool:
    """Whether little is left to gain, if the gains go on shrinking as they last did."""
    if len(kept) < 2:
        return False
    gain = (kept[-1] - kept[-2]) / kept[-1]
    if len(kept) < 3 or gain < _TOLERANCE:
        return gain < _TOLERANCE
    earlier = (kept[-2] - kept[-3]) / kept[-1]
    return gain < 4 * _TOLERANCE and gain**2 < _TOLERANCE * (earlier - gain)


def _search(tall: Floats, rank: int, wanted: float) -> tuple[Floats, Floats, Doubles] | None:
    """Find orthonormal rows that nearly hold the leading right singular vectors of `tall`.

    This is block Lanczos iteration. Returns the rows, their images under `tall`, and the images'
    Gram matrix, or None where so many are needed that the whole Gram matrix is quicker."""
    rows, columns = tall.shape
    # A block narrower than the rank would miss some of many singular values that are equal.
    width, most = max(rank, _LEAST_BLOCK), columns
    if wanted < np.inf:
        width, most = _BLOCK_FOR_A_SHARE, columns // 3
    if 6 * width > columns:
        return None
    basis, images = np.empty((0, columns), F32), np.empty((0, rows), F32)
    gram, spectra = np.empty((0, 0)), list[Doubles]()
    probes = np.random.default_rng(0).random((width, rows), np.float32) - np.float32(0.5)
    while len(basis) + width <= most:
        block = _new_directions(_times(probes, tall), basis)
        if not len(block):
            is_enough = len(basis) and (wanted == np.inf or gram.trace() >= wanted)
            return (basis, images, gram) if is_enough else None
        new = _times(block, tall.T)
        basis, images = np.vstack([basis, block]), np.vstack([images, new])
        edge = images @ new.T
        gram = np.block([[gram, edge[: len(gram)]], [edge.T]])
        spectra.append(np.asarray(np.linalg.eigvalsh(gram)[::-1], np.float64))
        needed = min(rank, rank_for(spectra[-1], wanted))
        if _has_settled([found[:needed].sum() for found in spectra if len(found) >= needed]):
            return basis, images, gram
        probes = new / np.sqrt(np.maximum(gram.diagonal()[-len(new) :, None], 1e-60)).astype(F32)
    return None


def truncate_matrix(matrix: Floats, rank: int, share: float | None = None) -> Truncated:
    """Cut a matrix to a rank or, if it is lower, the least that keeps a share of the energy."""
    wide = matrix.shape[0] < matrix.shape[1]
    tall = matrix.T if wide else matrix
    with np.errstate(over="ignore"):
        total = float(np.vecdot(matrix, matrix).sum(dtype=np.float64))
    if not total < float(np.finfo(F32).max):
        raise SavedDtypeOverflowError
    wanted = share * total if share else np.inf
    found = _search(tall, rank, wanted)
    basis, images, gram = found or (None, tall.T, finite_gram(tall.T).astype(np.float64))
    vectors, balance, kept = _leading(gram, rank, wanted)
    long, short = (vectors / balance).T.astype(F32) @ images, (vectors * balance).T.astype(F32)
    if basis is not None:
        short = short @ basis
    if not share and len(long) < rank:  # the matrix has a lower rank
        missing = (0, min(rank, tall.shape[1]) - len(long)), (0, 0)
        long, short = np.pad(long, missing), np.pad(short, missing)
    up, down = (short.T, long) if wide else (long.T, short)
    return Truncated(up, down, kept, total)
