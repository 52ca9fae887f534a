"""Prove that an entry's other values are impossible, and not just cut off from the present one.

An occupied site where the species was seen is certain: a term that reads that entry alone rules the
other value out. One of five bits with a fixed sum is not, since its term reads the other four too.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, take
from jmcmc.run.checks.immobile import joint, neighbours
from jmcmc.samplers.locality.reach import Dependencies, Entangled
from jmcmc.samplers.locality.terms import Sum
from jmcmc.samplers.locality.trace import Trace
from jmcmc.tracing.staging import Program, stage

# Continuous entries are moved by these multiples of their size, and every proof must still hold.
_SCATTERS = np.array([0, 0, 0.5, 0.5, 1.5, 1.5, 3, 3], np.float32)


@jax.jit
def ruled_out(target: Target, states: PyTree) -> jax.Array:
    """Which entries of the vector have all their nearby values ruled out."""
    position = take(states, 0)
    block = joint.continuous(target, position)
    if block is None:
        return _propagate(target, position)
    centre = block.target.unconstrain(block.value)
    noise = random.normal(jax.random.key(0), (len(_SCATTERS) // 2, len(centre)), centre.dtype)
    # In opposite pairs, so that each entry goes both ways.
    moves = jnp.stack([noise, -noise], 1).reshape(len(_SCATTERS), -1) * _SCATTERS[:, None]

    def at(move: jax.Array) -> jax.Array:
        value, _ = block.target.constrain(centre + move * (1 + abs(centre)), block.value)
        return _propagate(target, block.put(value))

    return jax.lax.map(at, moves).all(0)


def _propagate(target: Target, position: PyTree) -> jax.Array:
    """Unit propagation: a term counts against an entry if all the others it reads are certain."""
    size = sum(leaf.size for _, leaf in neighbours.countable(target, position))
    nothing = jnp.zeros(size, np.int32)
    staged = stage(lambda shift: target(neighbours.shifted(target, position, shift)[0]), nothing)
    if (structure := _structure(staged.program)) is None:
        return jnp.zeros(size, bool)
    total, reach = structure
    owners = reach.owners(staged.data)

    def excludes(change: jax.Array, certain: jax.Array) -> jax.Array:
        shift = jnp.where(certain, 0, change)
        # Entry numbers start at 1, and 0 pads the rows.
        is_open, against = jnp.append(False, ~certain), jnp.zeros(size + 1, bool)
        for terms, rows in zip(total.weighted(staged.data, shift), owners, strict=True):
            telling = ~(terms.ravel() > -np.inf) & (is_open[rows].sum(1) == 1)
            against = against.at[rows].max(jnp.broadcast_to(telling[:, None], rows.shape))
        return against[1:] | ~neighbours.shifted(target, position, shift)[1]

    def extend(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        certain, _ = loop
        changes = neighbours.shifts(target, position)
        found = jax.lax.map(functools.partial(excludes, certain=certain), changes).all(0)
        return certain | found, (found & ~certain).any()

    return jax.lax.while_loop(lambda loop: loop[1], extend, (nothing > 0, jnp.ones((), bool)))[0]


@functools.lru_cache(maxsize=16)
def _structure(program: Program) -> tuple[Sum, Dependencies] | None:
    total = Sum.of(Trace(program.closed))
    try:
        return total, Dependencies(total.trace, total.terms)
    except Entangled:
        return None
