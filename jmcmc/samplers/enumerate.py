"""Exact Gibbs updates over a finite support."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.sampler import Cost, Sampler
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.support import Countable
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.leaves import block_of, leaf_blocks, named_supports, refuse_permutation
from jmcmc.samplers.locality import Locality, Shares, rounds

MAX_VALUES = 1 << 20
# Values are scored this many scalar operations at a time, which bounds the memory.
_BATCH_COST = 1 << 20


class Enumerate(Sampler):
    """Weigh every value that an entry can take, and draw one. A step redraws each entry once.

    Each leaf needs a finite support: `jm.discrete(values)`, `jm.integer(low, high)`, or booleans.

    Entries that the traced log-density shows to be independent given the rest, such as the labels
    of a mixture or alternate pixels of an image, are redrawn together. Others take turns, at an
    evaluation of the log-density for each value of each entry.
    """

    def bind(self, target: Target, position: PyTree) -> Self:
        for name, support in named_supports(target, position):
            refuse_permutation(self, name, support)
            count = support.count if isinstance(support, Countable) else None
            if count is None:
                raise ValueError(
                    f"Enumerate needs a finite support for {name}. Declare one with "
                    "jm.discrete(values) or jm.integer(low, high), whose bounds are not traced."
                )
            if count > MAX_VALUES:
                raise ValueError(
                    f"Enumerate weighs at most {MAX_VALUES} values, but {name} has {count}. "
                    "Use jm.Metropolis() for it."
                )
        return super().bind(target, position)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        blocks = leaf_blocks(target, position)
        return Cost(sum(own.support.count * rounds(own, leaf) for own, leaf, _ in blocks), 200)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        state = state.replace(info=Info.of(True, 1))
        for number in range(len(jax.tree.leaves(state.position))):
            own, leaf, put = block_of(target, state.position, number)
            if leaf.size and own.support.count > 1:
                inner, locality = state.replace(position=leaf), Locality.of(own, leaf)
                if locality:
                    inner = _together(random.fold(key, 0, number), own, inner, locality)
                else:
                    inner = _in_turn(random.fold(key, 0, number), own, inner)
                state = inner.replace(position=put(inner.position))
        return state


def _in_turn(key: jax.Array, target: Target, state: State) -> State:
    def update(index: jax.Array, state: State) -> State:
        entry, value, put = target.entry(state.position, 0, index)
        new = _draw(random.fold(key, index), entry, state.replace(position=value))
        return new.replace(position=put(new.position))

    if state.position.size == 1:
        return update(jnp.int32(0), state)
    return jax.lax.fori_loop(0, state.position.size, update, state)


def _draw(key: jax.Array, target: Target, state: State) -> State:
    """Redraw one scalar. Its present value's weight is known, so only the others are evaluated."""
    support, current = target.support, state.position
    others = jnp.arange(support.count - 1, dtype=np.int32)
    ranks = others + (others >= support.rank(current))

    def weigh(rank: jax.Array) -> jax.Array:
        # The support's own values need no search for them in it.
        value = jnp.where(support.has(rank), support.value(rank).astype(current.dtype), current)
        return jnp.where(support.has(rank), target(value), -np.inf)

    logits = jax.lax.map(weigh, ranks, batch_size=max(_BATCH_COST // max(target.cost, 1), 1))
    logits = jnp.append(logits, state.logdensity)
    faults = _faults(logits.max())
    choice = jnp.where(faults == 0, random.categorical(key, logits), len(others))
    value = support.value(choice + (choice >= support.rank(current))).astype(current.dtype)
    position = jnp.where(choice == len(others), current, value)
    return state.replace(position=position, logdensity=logits[choice]).flagged(faults)


def _together(key: jax.Array, target: Target, state: State, locality: Locality) -> State:
    """Redraw sets of independent entries. Each entry's values race on exponential clocks."""
    support, dtype = target.support, state.logdensity.dtype

    def update(chosen: jax.Array, shares: Shares, state: State) -> State:
        current = state.position

        def race(
            rank: jax.Array, leader: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            best, winner = leader
            runs = chosen & support.has(rank)
            trial = jnp.where(runs, support.value(rank).astype(current.dtype), current)
            time = random.exponential(key, current.shape, dtype, rank) + jnp.finfo(dtype).tiny
            speed = jnp.where(runs, shares(trial) - jnp.log(time), -np.inf)
            return jnp.maximum(best, speed), jnp.where(speed > best, trial, winner)

        nobody = jnp.full(current.shape, -np.inf, dtype), current
        best, winner = jax.lax.fori_loop(np.int32(0), np.int32(support.count), race, nobody)
        position = jnp.where(jnp.isfinite(best), winner, current)
        return state.replace(position=position).flagged(_faults(jnp.where(chosen, best, 0)))

    state = locality.sweep(update, state)
    logdensity = target(state.position)
    return state.replace(logdensity=logdensity).flagged(_faults(logdensity))


def _faults(highest: jax.Array) -> jax.Array:
    """From the highest log-weight of each entry, which is NaN if any is."""
    hopeless = ~(highest > -np.inf)
    return Fault.INFINITE.when((highest == np.inf).any()) | Fault.BAD_WEIGHTS.when(hopeless.any())
