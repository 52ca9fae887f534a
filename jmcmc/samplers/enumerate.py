"""Exact Gibbs updates over a finite support."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.pytree import PyTree
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.support import Countable
from jmcmc.core.target import Target

MAX_VALUES = 1 << 20
# Values are scored this many scalar operations at a time, which bounds the memory.
_BATCH_COST = 1 << 20


class Enumerate(Sampler):
    """Weigh every value that an entry can take, and draw one. Entries take their turns in order.

    Each leaf needs a finite support: `jm.discrete(values)`, `jm.integer(low, high)`, or booleans.
    """

    def bind(self, target: Target, position: PyTree) -> Self:
        for name, (support, _) in zip(target.names(position), target.leaves(position), strict=True):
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

    def effort(self, target: Target, position: PyTree) -> int:
        pairs: list[Any] = target.leaves(position)
        return sum(support.count * leaf.size for support, leaf in pairs)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        return 200

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        state = state.replace(info=Info.of(True, 1))
        for number, leaf in enumerate(jax.tree.leaves(state.position)):

            def update(index: jax.Array, state: State, number: int = number) -> State:
                entry, value, put = target.entry(state.position, number, index)
                new = _draw(random.fold(key, index, number), entry, state.replace(position=value))
                return new.replace(position=put(new.position))

            if leaf.size == 1:
                state = update(jnp.int32(0), state)
            elif leaf.size:
                state = jax.lax.fori_loop(0, leaf.size, update, state)
        return state


def _draw(key: jax.Array, target: Target, state: State) -> State:
    """Redraw one scalar. Its present value's weight is known, so only the others are evaluated."""
    support, current = target.support, state.position
    if support.count == 1:
        return state
    others = jnp.arange(support.count - 1, dtype=np.int32)
    ranks = others + (others >= support.rank(current))

    def weigh(rank: jax.Array) -> jax.Array:
        value = support.value(rank)
        return target.evaluate(value.astype(current.dtype), current, support.contains(value))[1]

    logits = jax.lax.map(weigh, ranks, batch_size=max(_BATCH_COST // max(target.cost, 1), 1))
    logits = jnp.append(logits, state.logdensity)
    faults = Fault.INFINITE.when((logits == np.inf).any()) | Fault.BAD_WEIGHTS.when(
        jnp.isnan(logits).any() | (logits == -np.inf).all()
    )
    choice = jnp.where(faults == 0, random.categorical(key, logits), len(others))
    value = support.value(choice + (choice >= support.rank(current))).astype(current.dtype)
    position = jnp.where(choice == len(others), current, value)
    return state.replace(position=position, logdensity=logits[choice]).flagged(faults)
