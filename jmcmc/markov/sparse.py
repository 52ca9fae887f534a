"""The quantities of `dense`, for a SciPy matrix too large to be made dense."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jmcmc.markov import dense, iterative, reduction, structure
from jmcmc.markov.arrays import DENSE_STATES
from jmcmc.markov.elimination import factor
from jmcmc.markov.powers import total_variation

MOST_WORK = 10**10  # entries visited, when a law is advanced one step at a time
_STEP_OVERHEAD = 10**4  # the cost of a step however small, in entries
_ARNOLDI_RESTARTS = 100


def stationary(matrix: sparse.sparray) -> np.ndarray:
    """The stationary law if there is only one, with its residual checked."""
    found = structure.analyse(matrix)
    if found.recurrent.sum() > 1:
        return np.full(matrix.shape[0], np.nan)
    inside = found.recurrent[found.classes]
    law = np.zeros(matrix.shape[0])
    law[inside] = _irreducible_law(matrix if inside.all() else matrix[inside][:, inside])
    residual = abs(law @ matrix - law).sum()
    if residual > 1000 * iterative.RESIDUAL:
        raise ArithmeticError(f"The stationary law found has a residual of {residual:.1e}.")
    return law


def _irreducible_law(matrix: sparse.sparray) -> np.ndarray:
    log_weights = _balanced_log_weights(matrix, tolerance=1e-13)
    if log_weights is not None:
        weights = np.exp(log_weights - log_weights.max())
        return weights / weights.sum()
    levels, rates, _ = reduction.reduce(matrix, np.zeros(matrix.shape[0]))
    pivots = rates.sum(1)
    if len(pivots) <= DENSE_STATES:
        law = dense.stationary(rates.toarray())
    else:
        law = iterative.solve((rates / pivots[:, None]).T, np.zeros(len(pivots))) / pivots
    return reduction.restore_law(levels, law / law.sum())


def _balanced_log_weights(matrix: sparse.sparray, tolerance: float) -> np.ndarray | None:
    """Log weights in detailed balance with every move, or None if there are none."""
    back = matrix.T.tocsr()
    matrix.sort_indices()
    if not (np.array_equal(matrix.indptr, back.indptr) and (matrix.indices == back.indices).all()):
        return None
    size = matrix.shape[0]
    source, target = np.arange(size).repeat(np.diff(matrix.indptr)), matrix.indices
    gains = np.log(matrix.data) - np.log(back.data)

    # Balance along a spanning forest fixes the weights. Sum to the roots by doubling.
    roots = np.unique(csgraph.connected_components(matrix)[1], return_index=True)[1]
    parents = csgraph.dijkstra(
        matrix, indices=roots, unweighted=True, min_only=True, return_predecessors=True
    )[1]
    parents[roots] = roots
    in_tree = parents[target] == source
    log_weights = np.zeros(size)
    log_weights[target[in_tree]] = gains[in_tree]
    while (parents != parents[parents]).any():
        log_weights += log_weights[parents]
        parents = parents[parents]
    slack = tolerance + 32 * np.finfo(float).eps * abs(log_weights).max()
    balanced = (abs(log_weights[source] + gains - log_weights[target]) <= slack).all()
    return log_weights if balanced else None


def _solve(matrix: sparse.sparray, going: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The columns x = right + Px on the `going` states, and 0 on the rest, which they reach."""
    rows = matrix[going]
    levels, rates, slack = reduction.reduce(rows[:, going], rows @ (~going).astype(float))

    def solve_rest(right: np.ndarray) -> np.ndarray:
        if len(slack) <= DENSE_STATES:
            factors = factor(rates.toarray(), slack)
            return factors.solve(right) * (np.nan if factors.roots.any() else 1)
        pivots = (rates.sum(1) + slack)[:, None]
        jumps = rates / pivots
        return np.column_stack(
            [iterative.solve(jumps, b) if b.any() else b for b in (right / pivots).T]
        )

    solution = np.zeros(right.shape)
    if going.any():
        solution[going] = reduction.solve_through(levels, right[going], solve_rest)
    return solution


def _can_reach(matrix: sparse.sparray, target: np.ndarray) -> np.ndarray:
    if not target.any():
        return target
    return np.isfinite(structure.distances(matrix.T, np.flatnonzero(target)))


def first_reached(matrix: sparse.sparray, targets: np.ndarray) -> np.ndarray:
    stopped = np.any(targets, axis=1)
    going = _can_reach(matrix, stopped) & ~stopped
    return targets + _solve(matrix, going, matrix @ targets.astype(float))


def hitting_times(matrix: sparse.sparray, target: np.ndarray) -> np.ndarray:
    stopped = sparse.diags_array((~target).astype(float)) @ matrix
    stopped.eliminate_zeros()
    endless = _can_reach(stopped, ~_can_reach(matrix, target))
    times = _solve(matrix, ~endless & ~target, np.ones((len(target), 1)))
    return np.where(endless, np.inf, times[:, 0])


def asymptotic_variance(matrix: sparse.sparray, values: np.ndarray, law: np.ndarray) -> np.ndarray:
    centred = values - law @ values
    going = (law > 0) & (np.arange(len(law)) != law.argmax())
    sums = _solve(matrix, going, centred[:, None])[:, 0]
    return np.maximum(law @ (centred * (2 * sums - centred)), 0)


def is_reversible(matrix: sparse.sparray) -> bool:
    found = structure.analyse(matrix)
    inside = found.recurrent[found.classes]
    return _balanced_log_weights(matrix[inside][:, inside], 2 * dense.BALANCE_TOLERANCE) is not None


def reversal(matrix: sparse.sparray) -> Any:
    if _balanced_log_weights(matrix, tolerance=1e-13) is not None:
        return matrix
    flows = (matrix * stationary(matrix)[:, None]).T.tocsr()
    with np.errstate(all="ignore"):
        totals = flows.sum(1)
        return flows / np.where(totals.all(), totals, np.nan)[:, None]


def spectral_gap(matrix: sparse.sparray) -> np.ndarray:
    """By Arnoldi's or Lanczos's iteration, which needs a gap that is not too small."""
    balanced = _balanced_log_weights(matrix, tolerance=1e-13) is not None
    solver, operator = (
        (linalg.eigsh, (matrix * matrix.T).sqrt()) if balanced else (linalg.eigs, matrix)
    )
    start = np.random.default_rng(0).random(matrix.shape[0])
    try:
        values = solver(
            operator, 2, v0=start, tol=1e-9, maxiter=_ARNOLDI_RESTARTS, return_eigenvectors=False
        )
    except linalg.ArpackNoConvergence as error:
        raise ArithmeticError(
            "This sparse chain's leading eigenvalues are too close together to be found by "
            "iteration. If it fits in memory, pass matrix.toarray()."
        ) from error
    return np.maximum(1 - abs(values).min(), 0)


def advance(matrix: sparse.sparray, law: np.ndarray, steps: int) -> np.ndarray:
    if steps > _most_steps(matrix):
        raise _too_many_steps(matrix)
    moves = matrix.T
    for _ in range(steps):
        law = moves @ law
    return law / law.sum()


def mixing_time(
    matrix: sparse.sparray, start: np.ndarray, law: np.ndarray, epsilon: float
) -> float:
    moves, period, earlier = matrix.T, structure.analyse(matrix).period, law
    for time in range(_most_steps(matrix) + 1):
        if total_variation(start, law) <= epsilon:
            return time
        if period > 1 and time % period == 0:
            if total_variation(start, earlier) <= np.finfo(float).eps * period:
                return np.inf  # It has settled into a cycle.
            earlier = start
        start = moves @ start
    raise _too_many_steps(matrix)


def _most_steps(matrix: sparse.sparray) -> int:
    return MOST_WORK // (matrix.nnz + _STEP_OVERHEAD)


def _too_many_steps(matrix: sparse.sparray) -> ValueError:
    return ValueError(
        f"A large sparse chain is advanced one step at a time, and this one for at most "
        f"{_most_steps(matrix):,} steps. For the long run, use limit() or stationary()."
    )
