"""Subtraction-free elimination for sparse chains, of many states at a time.

States with no move between them can be eliminated together, by one sparse product. That goes on
while it keeps the matrix sparse: to the end for paths, bands, cycles and trees, and hardly at all
for grids and random graphs.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jmcmc.markov.arrays import DENSE_STATES

_LEAST_PIVOT = 1e-280
_LEAST_PROGRESS = 0.01
_GROWTH, _SMALL = 1.5, 2**20  # A matrix may grow by this factor, or to this many entries.


class Level(NamedTuple):
    """One round: which states went, and how they were linked to those that stayed."""

    gone: np.ndarray
    pivots: np.ndarray
    entries: Any  # (kept, gone) rates
    exits: sparse.sparray  # (gone, kept) probabilities


def without_diagonal(matrix: sparse.sparray) -> Any:
    return sparse.csr_array(matrix - sparse.diags_array(matrix.diagonal()))


def reduce(rates: sparse.sparray, slack: np.ndarray) -> tuple[list[Level], Any, np.ndarray]:
    """Eliminate what is cheap. Gives the rounds, and the rates and slack of the states left."""
    rates, levels = without_diagonal(rates), []
    budget = max(_SMALL, _GROWTH * rates.nnz)
    shuffle = np.random.default_rng(0)
    while len(slack) > DENSE_STATES:
        pivots = rates.sum(1) + slack
        gone = _independent_states(rates, pivots, budget - rates.nnz, shuffle)
        if gone.mean() < _LEAST_PROGRESS:
            break
        kept = rates[~gone]
        entries, exits = kept[:, gone], rates[gone][:, ~gone]
        exits.data /= pivots[gone].repeat(np.diff(exits.indptr))
        levels.append(Level(gone, pivots[gone], entries, exits))
        rates = without_diagonal(kept[:, ~gone] + entries @ exits)
        slack = slack[~gone] + entries @ (slack[gone] / pivots[gone])
    return levels, rates, slack


def _independent_states(
    rates: sparse.sparray, pivots: np.ndarray, room: float, shuffle: Any
) -> np.ndarray:
    """States that add fewer links than any neighbour would, if they all fit in `room` entries."""
    size = len(pivots)
    outgoing, incoming = np.diff(rates.indptr), np.bincount(rates.indices, minlength=size)
    added = incoming * outgoing - incoming - outgoing
    cost = np.where(pivots > _LEAST_PIVOT, added + shuffle.random(size), np.inf)
    source, target = np.arange(size).repeat(outgoing), rates.indices
    chosen = cost < np.inf
    chosen[np.where(cost[source] > cost[target], source, target)] = False
    return chosen if added[chosen].sum() <= room else chosen & (added <= 0)


def restore_law(levels: list[Level], law: np.ndarray) -> np.ndarray:
    """The stationary law of all the states, from that of the states left."""
    for level in reversed(levels):
        law = _interleave(level.gone, law @ level.entries / level.pivots, law)
        law /= law.sum()
    return law


def solve_through(levels: list[Level], right: np.ndarray, solve_rest: Any) -> np.ndarray:
    """Solve x = right + Px for columns `right`, given a solver for the states left."""
    visits = []
    for level in levels:
        visits.append(right[level.gone] / level.pivots[:, None])
        right = right[~level.gone] + level.entries @ visits[-1]
    solution = solve_rest(right)
    for level in reversed(levels):
        solution = _interleave(level.gone, visits.pop() + level.exits @ solution, solution)
    return solution


def _interleave(gone: np.ndarray, theirs: np.ndarray, others: np.ndarray) -> np.ndarray:
    whole = np.empty((len(gone), *others.shape[1:]))
    whole[gone], whole[~gone] = theirs, others
    return whole
