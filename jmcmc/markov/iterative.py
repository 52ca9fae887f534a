"""Checked iterative solutions of the sparse systems that are too tangled to eliminate."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

RESIDUAL = 1e-12  # relative to the terms of the equations
_AGREEMENT = 1e-7
_STEPS, _ROUNDS = 40, 50
_SLOW = 0.3  # Unaided rounds that cut the residual by less than this are given up.
_SHIFT = 1e-13  # It makes a singular system factorable, and is too small to slow the iteration.
_FACTOR_ENTRIES = 2 * 10**8


class System:
    """(I - J) x = b, where J is a jump matrix or its transpose."""

    def __init__(self, jumps: Any) -> None:
        self._jumps = jumps.tocsr()
        self._matrix = sparse.eye_array(jumps.shape[0], format="csr") - self._jumps
        self._preconditioner: Any = None

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The solution; for a `right` of zeros, the one that sums to 1.

        A small residual proves little for a chain that nearly falls apart, whose parts keep
        whatever weight they start with. So two different starts must also agree.
        """
        size = len(right)
        ramp = np.linspace(0.5, 1.5, size) * np.random.default_rng(0).uniform(0.5, 1.5, size)
        scale = abs(right).max() or 1 / size
        first, second = (self._iterate(right, scale * start) for start in (np.ones(size), ramp))
        error = abs(first - second).sum() / abs(first).sum()
        if not error <= _AGREEMENT:
            raise _failure(f"two solutions differ by {error:.1e}, as it is nearly reducible")
        return first

    def _iterate(self, right: np.ndarray, solution: np.ndarray) -> np.ndarray:
        history = [np.inf, np.inf]
        for _ in range(_ROUNDS):
            if not right.any():
                solution = np.maximum(solution / solution.sum(), 0)
            residual = right - self._matrix @ solution
            error = abs(residual).sum() / (abs(solution).sum() + abs(right).sum())
            if error <= RESIDUAL / 1000 or (error <= RESIDUAL and error > history[-1] / 2):
                return solution
            if self._preconditioner is None and not error < _SLOW**2 * history[-2]:
                self._preconditioner = self._factor()
            history.append(error)
            unit = abs(residual).max()
            with np.errstate(all="ignore"):
                step, _ = linalg.bicgstab(
                    self._matrix, residual / unit, rtol=1e-6, maxiter=_STEPS, M=self._preconditioner
                )
            if np.isfinite(step).all():
                solution = solution + unit * step
        raise _failure(f"its residual stayed at {error:.1e}")

    def _factor(self) -> Any:
        """LU factors, complete if they fit in `_FACTOR_ENTRIES`."""
        shifted = (1 + _SHIFT) * sparse.eye_array(self._jumps.shape[0]) - self._jumps
        factors = linalg.spilu(
            shifted.tocsc(),
            drop_tol=0,
            fill_factor=max(2, min(100, _FACTOR_ENTRIES / shifted.nnz)),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
        )
        return linalg.LinearOperator(shifted.shape, factors.solve, dtype=float)


def _failure(reason: str) -> ArithmeticError:
    return ArithmeticError(
        f"This sparse chain could not be solved accurately: {reason}. If it fits in memory, pass "
        "matrix.toarray(), which is solved by exact elimination."
    )
