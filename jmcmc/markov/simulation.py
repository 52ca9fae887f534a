"""Paths of a finite chain, on jmcmc's engines."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import engines
from jmcmc.core import random, settings
from jmcmc.markov.alias import Tables, build
from jmcmc.markov.arrays import Array
from jmcmc.pytree import namespace
from jmcmc.tracing.scans import stable_scan

MOST_STATES_RECORDED = 2**31 - 1
# Starts are drawn as if at a step that no path reaches.
_START_STEP = np.uint32(2**32 - 1)
Walker = tuple[jax.Array, jax.Array]  # its state, and its number among the chains


@jax.jit
def step(tables: Tables, key: jax.Array, state: jax.Array, size: int) -> jax.Array:
    """The index of the next state. An index of `size` is no state, and stays so."""
    following = tables.draw(random.fold(key, 0), jnp.minimum(state, size - 1))
    return jnp.where(state < size, following, size)


@jax.jit
def step_in_row(row: jax.Array, key: jax.Array, known: jax.Array) -> jax.Array:
    """`step` for a traced matrix, whose whole table would be rebuilt at every call."""
    following = build(row[None]).draw(random.fold(key, 0), jnp.int32(0))
    return jnp.where(known & ~jnp.isnan(row).any(), following, len(row))


def drawn_starts(key: jax.Array, law: Array, chains: int | None) -> jax.Array:
    """An index for each chain, drawn from `law`. A traced law that is invalid gives its size."""
    count = 1 if chains is None else settings.whole(chains, "chains", most=random.MAX_CHAINS)
    return _draw_each(build(law[None]), key, ~namespace(law).isnan(law).any(), count)


@functools.partial(jax.jit, static_argnames="count")
def _draw_each(tables: Tables, key: jax.Array, is_valid: jax.Array, count: int) -> jax.Array:
    def draw(chain: jax.Array) -> jax.Array:
        return tables.draw(random.fold(key, _START_STEP, chain), jnp.int32(0))

    return jnp.where(is_valid, jax.vmap(draw)(jnp.arange(count)), tables.slots.shape[1])


def as_starts(first: Array, chains: int | None, steps: int) -> Array:
    """An index for each chain, from one for all or one each."""
    count = first.size if chains is None else settings.whole(chains, "chains")
    if first.shape not in ((), (count,)) or not count:
        raise ValueError(
            f"start must be one state, or one for each of the {count} chains, but has shape "
            f"{first.shape}."
        )
    if count > random.MAX_CHAINS or count * steps > MOST_STATES_RECORDED:
        raise ValueError(
            f"One call simulates at most {random.MAX_CHAINS:,} chains and records at most "
            f"{MOST_STATES_RECORDED:,} states, but got {count:,} chains of {steps:,} steps. "
            "Simulate in parts, each with a new key and the last states as its start."
        )
    return namespace(first).broadcast_to(first, (count,))


def _step(
    shared: tuple[Tables, jax.Array], walker: Walker, time: jax.Array
) -> tuple[Walker, jax.Array]:
    (tables, key), (state, chain) = shared, walker
    state = tables.draw(random.fold(key, time, chain), state)
    return (state, chain), state


@stable_scan()
def paths(tables: Tables, key: jax.Array, starts: jax.Array, steps: int, engine: str) -> jax.Array:
    """The index of each chain's state after each step, shaped (chain, step)."""
    return engines.attempt(functools.partial(_paths, tables, key, starts, steps), engine)[0]


@functools.partial(jax.jit, static_argnames=("steps", "engine"))
def _paths(tables: Tables, key: jax.Array, starts: jax.Array, steps: int, engine: str) -> jax.Array:
    walkers = (starts, jnp.arange(len(starts), dtype=jnp.int32))
    return engines.run(engines.Job(_step, (tables, key), walkers, steps, steps), engine)[1]
