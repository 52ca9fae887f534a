"""Aggregation multigrid (Notay 2010): a preconditioner for chains that mix slowly.

Iteration spreads probability one move at a time. Merging strongly linked states, again and again,
gives small chains on which it travels far, in memory proportional to the matrix.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jmcmc.markov.reduction import without_diagonal

Solver = Callable[[np.ndarray], np.ndarray]
_COARSEST = 400
_DAMPING = 0.8
_WORTH_TWO_VISITS = 0.45  # A level with a larger share of its parent's entries is visited once.


def preconditioner(matrix: sparse.sparray, shape: np.ndarray) -> Solver:
    """An approximate inverse of an M-matrix, for solutions that vary locally as `shape` does."""
    size = len(shape)
    if size <= _COARSEST:
        scale = np.where(matrix.diagonal() > 0, matrix.diagonal(), 1)
        inverse = np.linalg.pinv(matrix.toarray() / scale, rcond=1e-13) / scale[:, None]
        return inverse.dot
    diagonal = matrix.diagonal()
    relax = _DAMPING / np.where(diagonal > 0, diagonal, np.inf)
    groups = _aggregate(matrix * shape)
    coarse_shape = np.bincount(groups, shape)
    within = shape / coarse_shape[groups]
    merge = sparse.csr_array((np.ones(size), groups, np.arange(size + 1)))
    coarse = (merge.T @ matrix @ (merge * within[:, None])).tocsr()
    descend = preconditioner(coarse, coarse_shape)
    visits = 2 if coarse.nnz < _WORTH_TWO_VISITS * matrix.nnz else 1

    def cycle(right: np.ndarray) -> np.ndarray:
        solution = relax * right
        residual = np.bincount(groups, right - matrix @ solution)
        solution += within * least_residual(coarse, residual, descend, visits)[groups]
        return solution + relax * (right - matrix @ solution)

    return cycle


def least_residual(
    matrix: sparse.sparray, right: np.ndarray, guess: Solver, steps: int
) -> np.ndarray:
    """Generalised conjugate residuals, which unlike GMRES allow a `guess` that is not linear."""
    solution, residual = np.zeros_like(right), right.copy()
    taken: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(steps):
        direction = guess(residual)
        image = matrix @ direction
        for earlier, its_image in taken:
            overlap = image @ its_image
            direction, image = direction - overlap * earlier, image - overlap * its_image
        length = np.linalg.norm(image)
        if not length > 0:
            break
        direction, image = direction / length, image / length
        taken.append((direction, image))
        amount = residual @ image
        solution += amount * direction
        residual -= amount * image
    return solution


def _aggregate(flows: Any) -> np.ndarray:
    """A group for each state, shared with the neighbour to which it is most strongly linked."""
    size = flows.shape[0]
    links = without_diagonal(abs(flows + flows.T))
    degrees = np.diff(links.indptr)
    source, target = np.arange(size).repeat(degrees), links.indices
    # Noise, the same in both directions, breaks ties and so keeps the groups small.
    noise = np.random.default_rng(0).random(size)
    scale = np.sqrt(links.sum(1))
    strength = links.data / scale[target] * (1 + (noise[source] + noise[target]) % 1 / 2)
    linked = degrees > 0
    best = np.maximum.reduceat(strength, links.indptr[:-1][linked]).repeat(degrees[linked])
    partner = np.full(size, np.argmin(linked))  # States with no link share one group.
    partner[source[strength == best]] = target[strength == best]
    pairs = sparse.csr_array((np.ones(size), partner, np.arange(size + 1)), shape=(size, size))
    return csgraph.connected_components(pairs, directed=False)[1]
