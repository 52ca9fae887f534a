"""Checked iterative solutions of the sparse systems that are too tangled to eliminate."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from jmcmc.markov import multigrid

RESIDUAL = 1e-12  # relative to the size of the solution
_GOAL = 1e-15
_AGREEMENT = 1e-6
_ROUNDS, _PLAIN_STEPS, _MULTIGRID_STEPS = 100, 40, 10
_SLOW = 0.1  # A round that leaves more of the residual than this calls for (new) multigrid.
_STALLED = 8  # rounds in which the residual has not halved


def solve(jumps: Any, right: np.ndarray) -> np.ndarray:
    """The x with x = right + jumps @ x; for a `right` of zeros, the one that sums to 1.

    A small residual proves little for a chain that nearly falls apart, whose parts keep whatever
    weight they start with. So the solution is disturbed, and must be found again.
    """
    size = len(right)
    matrix = (sparse.eye_array(size) - jumps).tocsr()
    (first,) = deque(_improve(matrix, right, right if right.any() else np.ones(size)), maxlen=1)
    noise = np.linspace(0, 1, size) * np.random.default_rng(0).random(size)
    for second in _improve(matrix, right, first * (1 + noise)):
        error = abs(first - second).sum() / abs(first).sum()
        if error <= _AGREEMENT:
            return first
    raise _failure(f"two solutions differ by {error:.1e}, as it is nearly reducible")


def _improve(
    matrix: sparse.sparray, right: np.ndarray, solution: np.ndarray
) -> Iterator[np.ndarray]:
    """Better and better solutions, until the residual is as small as rounding allows."""
    is_law = not right.any()
    errors, cycle = [np.inf] * _STALLED, None
    for rounds in range(_ROUNDS):
        if is_law:
            solution = abs(solution) / abs(solution).sum()
        if rounds:  # A start is not yet evidence, however near it lies.
            yield solution
        residual = right - matrix @ solution
        error = abs(residual).sum() / abs(solution).sum()
        if rounds and (error <= _GOAL or RESIDUAL >= error > errors[-1] / 2):
            return
        if not error <= errors[-_STALLED] / 2:
            break
        if error > _SLOW * errors[-1] and (cycle is None or is_law):
            # A law is smooth only relative to itself, so its groups follow the latest estimate.
            shape = solution + 1e-30 * solution.max() if is_law else np.ones(len(right))
            cycle = multigrid.preconditioner(matrix, shape)
        errors.append(error)
        if error:
            unit = abs(residual).max()
            solution = solution + unit * _correction(matrix, residual / unit, cycle, _GOAL / error)
    raise _failure(f"its residual stayed at {error:.1e}")


def _correction(
    matrix: sparse.sparray, residual: np.ndarray, cycle: Any, enough: float
) -> np.ndarray:
    if cycle is not None:
        return multigrid.least_residual(matrix, residual, cycle, _MULTIGRID_STEPS)
    with np.errstate(all="ignore"):
        step, _ = linalg.bicgstab(matrix, residual, rtol=max(1e-6, enough), maxiter=_PLAIN_STEPS)
        # BiCGSTAB can break down. Dropping its step makes the round slow, which calls multigrid.
        helps = np.linalg.norm(residual - matrix @ step) < np.linalg.norm(residual)
    return step if helps else np.zeros_like(step)


def _failure(reason: str) -> ArithmeticError:
    return ArithmeticError(
        f"This sparse chain could not be solved accurately: {reason}. If it fits in memory, pass "
        "matrix.toarray(), which is solved by exact elimination."
    )
