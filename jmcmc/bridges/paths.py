"""Redraw a discrete site of a `scan` at all its steps at once.

Where some moves are impossible, no change of a single step leads from one likely path to another.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.accept import accept
from jmcmc.core.sampler import Cost, Sampler, Traits
from jmcmc.core.state import Info, State
from jmcmc.core.support import Integer, Shape
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.cycle import Cycle
from jmcmc.samplers.enumerate import Enumerate
from jmcmc.samplers.leaves import block_of
from jmcmc.tracing.staging import Staged

# A proposal evaluates the model once for each pair of values.
MOST_VALUES = 16


class Path(Integer):
    """Whole numbers whose first axis is a scan's steps.

    Attributes:
        terms: position -> the terms of the log-density that go with each entry.
    """

    terms: Staged = None  # type: ignore[assignment]

    def _values(self) -> Integer:
        return Integer(self.low, self.high, self.size)

    def check(self, name: str, leaf: Any) -> None:
        self._values().check(name, leaf)

    def entry(self, shape: Shape, index: jax.Array) -> Integer:  # type: ignore[override]
        return self._values().entry(shape, index)

    def reads(self, position: PyTree) -> bool:
        """Whether `position` is the model's own, and not one that a user has built around it."""
        return jax.tree.structure((position,)) == self.terms.program.inputs

    def __repr__(self) -> str:
        return repr(self._values())


def sampler() -> Sampler:
    """The default for paths. Single steps serve the models that are not Markov chains."""
    return Cycle(ForwardBackward(), Enumerate())


class ForwardBackward(Sampler):
    """Forward filtering and backward sampling (Chib 1996), as a Metropolis-Hastings proposal.

    It takes each term to depend on its own step's value and the one before. Where that is so, the
    proposal is the exact conditional, and is always accepted.
    """

    def traits(self) -> Traits:
        return super().traits()._replace(independent=True, whole_block=True)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        counts = [support.count or 0 for support in _paths(target, position).values()]
        return Cost(sum(count**2 + 1 for count in counts), 200)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        total, numbers = Info.of(False, 0, 0), _paths(target, state.position)
        for number in numbers:
            own, leaf, put = block_of(target, state.position, number)
            inner = _redraw(random.fold(key, number), own, state.replace(position=leaf))
            state, total = inner.replace(position=put(inner.position)), total.plus(inner.info)
        return state.replace(info=total.replace(acceptance=total.acceptance / len(numbers)))


def _paths(target: Target, position: PyTree) -> dict[int, Path]:
    """By the number of their leaf. A block may hold empty leaves of other kinds too."""
    supports = enumerate(support for support, _ in target.leaves(position))
    return {number: support for number, support in supports if isinstance(support, Path)}


def _redraw(key: jax.Array, target: Target, state: State) -> State:
    support, path = target.support, state.position
    weights = _pair_weights(target, path)
    ranks = _draw(random.fold(key, 0), weights)
    forth, back = _weight_of(ranks, weights), _weight_of(support.rank(path), weights)
    proposed = support.value(ranks).astype(path.dtype)
    position, logdensity = target.evaluate(proposed, path, forth > -np.inf)
    proposal = state.replace(position=position, logdensity=logdensity)
    return accept(random.fold(key, 1), state, proposal, back - forth)


def _pair_weights(target: Target, path: jax.Array) -> jax.Array:
    """Each term for every pair of ranks, with axes (step, rank before, rank, ...).

    A path that alternates between two ranks gives their terms at every step in one evaluation.
    """
    support, count = target.support, target.support.count
    is_even = (np.arange(len(path)) % 2 == 0).reshape(-1, *[1] * (path.ndim - 1))

    def terms(pair: jax.Array) -> jax.Array:
        ranks = jnp.broadcast_to(jnp.where(is_even, pair // count, pair % count), path.shape)
        found = support.terms(target.whole(support.value(ranks).astype(path.dtype)))
        return jnp.where(jnp.isfinite(found), found, -np.inf)

    table = jax.lax.map(terms, jnp.arange(count**2)).reshape(count, count, *path.shape)
    return jnp.moveaxis(jnp.where(is_even, table.swapaxes(0, 1), table), 2, 0)


def _draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """Ranks in proportion to the exponential of `_weight_of`."""

    def forward(before: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        joint = before[:, None] + weight
        after = jax.nn.logsumexp(joint, 0)
        return after - jnp.maximum(after.max(0), jnp.finfo(after.dtype).min), joint

    def backward(rank: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        joint, gumbel = step
        return (_at(joint, rank, 1) + gumbel).argmax(0).astype(np.int32), rank

    last, joints = jax.lax.scan(forward, weights[0, 0], weights[1:])
    times = random.exponential(key, weights[:, 0].shape, weights.dtype)
    gumbels = -jnp.log(times + jnp.finfo(times.dtype).tiny)
    end = (last + gumbels[0]).argmax(0).astype(np.int32)
    start, rest = jax.lax.scan(backward, end, (joints, gumbels[1:]), reverse=True)
    return jnp.concatenate([start[None], rest])


def _weight_of(ranks: jax.Array, weights: jax.Array) -> jax.Array:
    before = jnp.concatenate([jnp.zeros_like(ranks[:1]), ranks[:-1]])
    return jax.vmap(lambda w, old, new: _at(_at(w, old, 0), new, 0))(weights, before, ranks).sum()


def _at(table: jax.Array, rank: jax.Array, axis: int) -> jax.Array:
    """`table` at each path's own rank along `axis`. The paths are its last axes."""
    ranks = np.arange(table.shape[axis]).reshape(-1, *[1] * (table.ndim - axis - 1))
    return jnp.where(ranks == rank, table, -np.inf).max(axis)
