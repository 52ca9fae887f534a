"""Metropolis moves on permutations (Diaconis 2009, "The Markov chain Monte Carlo revolution")."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.accept import accept
from jmcmc.core.sampler import Cost, Sampler
from jmcmc.core.state import Info, State
from jmcmc.core.support import Permutation
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.leaves import block_of, named_supports


class Permute(Sampler):
    """Rearrange leaves whose support is `jm.permutation`. There is nothing to tune.

    A step makes as many proposals as there are entries. Each swaps two entries, reverses the run
    between them, or moves one to the other's place. The two are near or far, by position or by
    value, so it does not matter whether a leaf lists an order or the ranks.
    """

    def bind(self, target: Target, position: PyTree) -> Self:
        for name, support in named_supports(target, position):
            if not isinstance(support, Permutation):
                raise ValueError(
                    f"Permute moves permutations, but the support of {name} is not jm.permutation. "
                    "Declare it so, or give that leaf a jm.Gibbs block with another sampler."
                )
        return super().bind(target, position)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(target.dimension(position))

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        state = state.replace(info=Info.of(False, 0, 0))
        for number, leaf in enumerate(jax.tree.leaves(state.position)):

            def update(turn: jax.Array, state: State, number: int = number) -> State:
                own = random.fold(key, turn, number)
                _, leaf, put = block_of(target, state.position, number)
                new = _rearranged(own, leaf, turn)
                proposal = state.replace(position=put(new), logdensity=target(put(new)))
                # To stay is to be rejected, or a chain that is stuck would seem to be moving.
                moved = accept(own, state, proposal, jnp.where((new == leaf).all(), -np.inf, 0))
                return moved.replace(info=state.info.then(moved.info))

            if leaf.size:
                state = jax.lax.fori_loop(np.int32(0), np.int32(leaf.size), update, state)
        return state


def _rearranged(key: jax.Array, leaf: jax.Array, turn: jax.Array) -> jax.Array:
    """`leaf` with one of its permutations changed, by a map that is as likely as its inverse."""
    size = leaf.shape[-1]
    rows = leaf.reshape(-1, size)
    row, first = jnp.divmod(turn, size)
    coins, fraction = random.bits(key), random.uniform(key)
    kind, by_value, near = coins % 8, coins & 8, coins & 16
    # A distance of `size` changes nothing, so that the chain cannot be periodic.
    distance = jnp.where(near, size**fraction, 1 + size * fraction).astype(np.int32)
    second = (first + distance) % size
    low, high = jnp.minimum(first, second), jnp.maximum(first, second)

    def image(n: jax.Array) -> jax.Array:
        swapped = jnp.where((n == low) | (n == high), low + high - n, n)
        up, down = jnp.where(n == high, low, n + 1), jnp.where(n == low, high, n - 1)
        shifted = jnp.where(kind == 0, up, down)
        moved = jnp.where(kind < 2, shifted, jnp.where(kind < 4, low + high - n, swapped))
        return jnp.where((low <= n) & (n <= high), moved, n)

    old = rows[row]
    new = jnp.where(by_value, image(old.astype(np.int32)), old[image(jnp.arange(size))])
    return rows.at[row].set(new.astype(leaf.dtype)).reshape(leaf.shape)
