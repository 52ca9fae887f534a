"""The exact transition matrices of samplers."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jmcmc.markov.arrays import Array, constant, is_sparse, numeric, share
from jmcmc.pytree import namespace

MOST_GIBBS_STATES = 4096
_MOST_SHUFFLED_ENTRIES = 2**28


def metropolis_hastings(weights: Array, proposal: Any) -> Any:
    """P_ij = Q_ij min(1, w_j Q_ji / (w_i Q_ij)), with what is rejected on the diagonal."""
    if not is_sparse(proposal):
        return _dense_metropolis_hastings(weights, proposal)
    from scipy.sparse import diags_array

    moves, rejections = proposal.copy(), proposal.copy()
    source, target = proposal.nonzero()
    moves.data, rejections.data = _split(
        weights[source], weights[target], proposal.data, proposal[target, source]
    )
    return moves + diags_array(rejections.sum(1))


@numeric
def _dense_metropolis_hastings(weights: Array, proposal: Array) -> Array:
    moves, rejections = _split(weights[:, None], weights, proposal, proposal.T)
    return moves + namespace(moves).diag(rejections.sum(1))


@numeric
def _split(here: Array, there: Array, forward: Array, back: Array) -> tuple[Array, Array]:
    """The chance that a move is proposed and accepted, and that it is proposed and rejected."""
    xp = namespace((here, forward))
    # Any move is accepted from a state of no weight, so that the chain finds the target.
    impossible = here == 0
    ratio = share(there, xp.maximum(here, constant(there) * np.finfo(there.dtype).tiny))
    accepted = xp.where(impossible, forward, xp.minimum(forward, ratio * back))
    rejected = forward - accepted
    # A rejection that is only rounding would be a self-loop, and would hide a period.
    rounding = rejected <= 4 * np.finfo(rejected.dtype).eps * forward
    return accepted, rejected - constant(xp.where(rounding, rejected, 0))


def gibbs(table: Array, order: str) -> Array:
    """A sweep over the axes of `table`, in turn or shuffled; or an update of one at random."""
    if order not in ("systematic", "random", "single"):
        raise ValueError(f"order must be 'systematic', 'random' or 'single', but got {order!r}.")
    if not table.ndim or table.size > MOST_GIBBS_STATES:
        raise ValueError(
            f"table must have an axis for each variable and at most {MOST_GIBBS_STATES} entries, "
            f"but has shape {table.shape}. To sample a larger one, use jm.sample with jm.Gibbs."
        )
    xp = namespace(table)
    # Row i is the law of a chain started at state i, shaped like the table.
    start = xp.eye(table.size, dtype=table.dtype).reshape(table.size, *table.shape)

    def update(laws: Array, axis: int) -> Array:
        totals = table.sum(axis, keepdims=True)
        conditional = xp.where(totals == 0, 1 / table.shape[axis], share(table, totals))
        return laws.sum(axis + 1, keepdims=True) * conditional

    axes = range(table.ndim)
    if order == "systematic":
        laws = functools.reduce(update, axes, start)
    elif order == "single":
        laws = sum(update(start, axis) for axis in axes) / table.ndim
    else:
        laws = _in_every_order(update, [axis for axis in axes if table.shape[axis] > 1], start)
    return laws.reshape(table.size, table.size)


def _in_every_order(update: Callable[[Array, int], Array], axes: list[int], start: Array) -> Array:
    """The average over all orders of `axes`, built up through their subsets."""
    if 2 ** len(axes) * start.size > _MOST_SHUFFLED_ENTRIES:
        raise ValueError(
            f"Averaging over every order of {len(axes)} axes is too much work for a table of "
            f"{len(start)} entries. Use order='systematic' or order='single'."
        )
    laws: dict[frozenset[int], Array] = {frozenset(): start}
    for count in range(1, len(axes) + 1):
        laws = {
            done: sum(update(laws[done - {last}], last) for last in done) / count
            for done in map(frozenset, itertools.combinations(axes, count))
        }
    return laws[frozenset(axes)]
