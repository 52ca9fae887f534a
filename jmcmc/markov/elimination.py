"""Gaussian elimination without subtraction (Grassmann, Taksar and Heyman 1985).

Eliminating a state reroutes the paths through it, and leaves a smaller chain. Each pivot is the
probability of leaving a state: the *sum* of the rest of its row, never 1 minus its diagonal. So
every result is accurate in every entry, however nearly the chain falls apart.

A pivot of zero marks a *root*: the last state of a recurrent class. A root is sent to a sink with
probability 1, which makes I - P invertible without changing any solution that we ask for.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jmcmc.markov.arrays import (
    Array,
    constant,
    exponent_of,
    loop,
    normalize,
    numeric,
    power_of_two,
    product,
    share,
    solve_triangular,
)
from jmcmc.pytree import namespace

_BLOCK = 64
_TRACED_BLOCKS = 8  # Each is a loop to compile.
_NO_EXPONENT = -(2**30)


class Factors(NamedTuple):
    """I - P + diag(roots) = LU, in one matrix. U has a unit diagonal, and L holds the pivots."""

    packed: Array
    roots: Array

    def solve(self, right: Array) -> Array:
        """The x with x = right + Px, where nothing follows a root."""
        forward = solve_triangular(self.packed, right, lower=True)
        return solve_triangular(self.packed, forward, unit_diagonal=True)

    def visits(self, roots: Array) -> Array:
        """Stationary weights, for columns that hold the weight of each root and 0 elsewhere."""
        return solve_triangular(self.packed, roots, lower=True, trans=1)


class Weights(NamedTuple):
    """Numbers `mantissa * 2**exponent`, whose range has no practical limit."""

    mantissa: Array
    exponent: Array

    def law(self) -> Array:
        """The weights, scaled to sum to 1."""
        return normalize(_align(self.mantissa, self.exponent)[0])

    def ratios(self, root: int = 1) -> Array:
        """Entry (i, j) is weight j over weight i; or its square root, for a `root` of 2."""
        exponent = self.exponent // root
        dtype = self.mantissa.dtype
        mantissa = (self.mantissa * power_of_two(self.exponent % root, dtype)) ** (1 / root)
        gaps = (exponent - exponent[:, None]).clip(max=np.finfo(dtype).maxexp - 4)
        return share(mantissa, mantissa[:, None]) * power_of_two(gaps, dtype)


@numeric
def factor(rates: Array, slack: Array | None = None) -> Factors:
    """Factor the chain with off-diagonal `rates`, which leaves its states with chance `slack`."""
    xp, size = namespace(rates), len(rates)
    block = _BLOCK if xp is np else max(_BLOCK, -(-size // _TRACED_BLOCKS))
    return _factor(xp, rates, xp.zeros(size, rates.dtype) if slack is None else slack, block)


@numeric
def stationary_weights(factors: Factors) -> Weights:
    """Stationary weights: 1 at each root, and 0 at each transient state."""
    xp, size = namespace(factors.packed), len(factors.packed)
    index = xp.arange(size)
    inflows, pivots = -xp.tril(factors.packed, -1).T.copy(), factors.packed.diagonal()

    def restore(step: Any, weights: Weights) -> Weights:
        state = size - 1 - step
        flows, top = _align(weights.mantissa * inflows[state], weights.exponent)
        inflow, pivot = flows.sum(), pivots[state]
        above, below = exponent_of(inflow), exponent_of(pivot)
        above = xp.where(inflow > 0, above, 0)
        mantissa = inflow * power_of_two(-above, inflow.dtype)
        mantissa /= pivot * power_of_two(-below, pivot.dtype)
        new = (index == state) & ~factors.roots[state]
        return Weights(
            xp.where(new, mantissa, weights.mantissa),
            xp.where(new, top + above - below, weights.exponent),
        )

    start = Weights(factors.roots.astype(pivots.dtype), xp.zeros(size, np.int32))
    return loop(size, restore, start)


def _align(mantissa: Array, exponent: Array) -> tuple[Array, Array]:
    """The numbers, in units of 2 to the largest exponent among them; and that exponent."""
    xp = namespace(mantissa)
    top = xp.where(constant(mantissa) > 0, exponent, _NO_EXPONENT).max(-1, keepdims=True)
    top = xp.where(top == _NO_EXPONENT, 0, top)
    return mantissa * power_of_two(exponent - top, mantissa.dtype), top


def _factor(xp: ModuleType, rates: Array, slack: Array, block: int) -> Factors:
    """Halve the problem, so that nearly all the work is in matrix products."""
    if len(rates) <= block:
        return _factor_block(xp, rates, slack)
    half = len(rates) // 2
    onward = rates[:half, half:]
    first = _factor(xp, rates[:half, :half], slack[:half] + onward.sum(1), block)
    exits = xp.column_stack([onward, slack[:half] + first.roots])
    exits = solve_triangular(first.packed, exits, lower=True)
    entries = solve_triangular(first.packed, rates[half:, :half].T, trans=1, unit_diagonal=True).T
    detours = product(entries, exits)
    second = _factor(
        xp, rates[half:, half:] + detours[:, :-1], slack[half:] + detours[:, -1], block
    )
    packed = xp.block([[first.packed, -exits[:, :-1]], [-entries, second.packed]])
    return Factors(packed, xp.concatenate([first.roots, second.roots]))


def _factor_block(xp: ModuleType, rates: Array, slack: Array) -> Factors:
    size = len(rates)
    index = xp.arange(size + 1)

    def jumps(rows: Array, later: Array) -> tuple[Array, Array, Array]:
        rows = xp.where(later, rows, 0)
        pivots = rows.sum(-1, keepdims=True)
        roots = pivots < np.finfo(rows.dtype).tiny
        # Masked again, or the derivatives in unused entries could overflow and give NaN.
        return xp.where(later & ~roots, share(rows, pivots), roots & (index == size)), pivots, roots

    def eliminate(state: Any, table: Array) -> Array:
        onward, _, _ = jumps(table[state], index > state)
        return table + xp.where(index[:-1] > state, table[:, state], 0)[:, None] * onward

    table = loop(size - 1, eliminate, xp.column_stack([rates, slack]))
    upper, pivots, roots = jumps(table, index > index[:-1, None])
    diagonal = xp.diag(xp.where(roots, 1, pivots)[:, 0])
    return Factors(diagonal - (upper + xp.tril(table, -1))[:, :-1], roots[:, 0])
