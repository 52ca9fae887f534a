"""The discrete entries of a position as one vector, and the odds of their nearby values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.support import Countable, Integer
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree, take

STATES = 4
_FURTHEST = 4
# How many entries of each leaf are tried, and fewer if the density takes over this many operations.
_TRIED, _FEWER_TRIED, COSTLY = 64, 12, 10**5
_MOVERS = 8
_BATCH_COST = 1 << 20


class Survey(NamedTuple):
    """Some entries of each leaf, in order of leaf.

    Attributes:
        entries: their places in the vector.
        rare: which of them were asked about. The rest fill the rows.
        shift: the way to each one's likeliest other value.
        odds: that value's log odds against the present one, at each of a few states.
        isolated: which have other values, all impossible.
        moves_jointly: whether the entries of the same leaf that did change are isolated too, so
            that the sampler must be changing several at once.
    """

    entries: jax.Array
    rare: Array
    shift: jax.Array
    odds: jax.Array
    isolated: Array
    moves_jointly: Array


def countable(target: Target, position: PyTree) -> list[tuple[Any, Any]]:
    """The leaves that make up the vector, with their supports."""
    return [(s, x) for s, x in target.leaves(position) if isinstance(s, Countable) and x.size]


def entries(target: Target, states: PyTree) -> np.ndarray:
    """Where the vector's entries lie among all those of the position."""
    pairs = target.leaves(states)
    flags = [np.full(math.prod(x.shape[1:]), isinstance(s, Countable)) for s, x in pairs]
    return np.flatnonzero(np.concatenate(flags)).astype(np.int32)


def shifts(target: Target, position: PyTree) -> np.ndarray:
    """The changes in an entry's rank that are tried."""
    counts = [support.count or _FURTHEST + 1 for support, _ in countable(target, position)]
    sizes = np.arange(1, min(max(*counts, 2), _FURTHEST + 1), dtype=np.int32)
    return np.concatenate([sizes, -sizes])


def shifted(target: Target, position: PyTree, shift: jax.Array) -> tuple[PyTree, jax.Array]:
    """The position with each entry moved by so many ranks, and which could be. The rest stay."""
    leaves, allowed, first = [], [], 0
    for support, leaf in target.leaves(position):
        if isinstance(support, Countable):
            own, first = shift[first : first + leaf.size].reshape(leaf.shape), first + leaf.size
            if isinstance(support, Integer):
                new = leaf.astype(jnp.promote_types(leaf.dtype, np.int32)) + own
                inside = support.admits(new)
            else:
                rank = support.rank(leaf) + own
                new, inside = support.value(rank), (rank >= 0) & (rank < (support.count or 0))
            leaf = jnp.where(inside, new.astype(leaf.dtype), leaf)
            allowed.append(inside.ravel())
        leaves.append(leaf)
    return jax.tree.structure(position).unflatten(leaves), jnp.concatenate(allowed)


def score(target: Target, position: PyTree, shift: jax.Array) -> jax.Array:
    """The log-density there, or minus infinity if that is off the support or not a number."""
    moved, allowed = shifted(target, position, shift)
    logdensity = target(moved).astype(jnp.result_type(float))
    return jnp.where(allowed.all() & ~jnp.isnan(logdensity), logdensity, -np.inf)


def over_grid(function: Callable[..., Any], shape: tuple[int, ...], cost: int) -> Any:
    """`function` of every index of an array of this shape, in bounded memory."""
    count = math.prod(shape)
    width = min(max(_BATCH_COST // max(cost, 1), 1), count)
    # Whole batches only, so that the function is compiled once.
    numbers = np.arange(-(-count // width) * width).reshape(-1, width) % count
    indices = [index.astype(np.int32) for index in np.unravel_index(numbers, shape)]
    results = jax.lax.map(lambda batch: jax.vmap(function)(*batch), indices)
    return jax.tree.map(lambda x: x.ravel()[:count].reshape(shape), results)


def tried(target: Target, size: int) -> int:
    """How many rows of a survey a leaf of this size has."""
    return min(size, _TRIED if target.cost < COSTLY else _FEWER_TRIED)


def evenly(keys: jax.Array, among: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Indices spread evenly from the lowest key to the highest, and which are of chosen ones."""
    order, total, turn = jnp.lexsort((keys, ~among)), among.sum(), jnp.arange(count)
    spacing = jnp.maximum((total - 1) / max(count - 1, 1), 1)
    places = jnp.minimum(jnp.round(turn * spacing).astype(np.int32), len(keys) - 1)
    return order[places].astype(np.int32), turn < total


@jax.jit
def survey(target: Target, states: PyTree, rare: jax.Array) -> Survey:
    """Try the nearby values of some `rare` entries, chosen to have all kinds of present value."""
    example, count = take(states, 0), min(len(jax.tree.leaves(states)[0]), STATES)
    rows, movers, first = [], [], 0
    for number, (_, leaf) in enumerate(countable(target, example)):
        own, size = rare[first : first + leaf.size], tried(target, leaf.size)
        places, asked = evenly(leaf.ravel(), own, size)
        rows.append((first + places, asked, np.full(size, number)))
        places, moved = evenly(leaf.ravel(), ~own, _MOVERS)
        movers.append((first + places, moved))
        first += leaf.size
    chosen, asked, leaf_of = map(jnp.concatenate, zip(*rows, strict=True))
    others, moved = map(jnp.stack, zip(*movers, strict=True))
    every = jnp.concatenate([chosen, others.ravel()])
    changes = jnp.asarray(np.pad(shifts(target, example), (0, 1)))

    def one(state: jax.Array, row: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = take(states, state)
        shift = jnp.where(jnp.arange(first) == every[row], changes[change], 0)
        return score(target, position, shift), shifted(target, position, shift)[1].all()

    scores, allowed = over_grid(one, (count, len(every), len(changes)), target.cost + first)
    odds, allowed = (scores[..., :-1] - scores[..., -1:]).astype(np.float32), allowed[..., :-1]
    isolated = allowed.any((0, 2)) & (odds == -np.inf).all((0, 2))
    moves_jointly = moved.any(1) & (isolated[len(chosen) :].reshape(moved.shape) | ~moved).all(1)
    best = odds[0, : len(chosen)].argmax(1)
    likeliest = odds[:, jnp.arange(len(chosen)), best]
    return Survey(
        chosen,
        asked,
        changes[best],
        likeliest,
        asked & isolated[: len(chosen)],
        moves_jointly[leaf_of],
    )
