"""A random walk for each of many integers, such as latent counts, that moves them together."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.accept import accept_ratio
from jmcmc.core.pytree import PyTree, static
from jmcmc.core.sampler import Sampler, Window
from jmcmc.core.state import Info, State
from jmcmc.core.target import Target
from jmcmc.samplers.leaves import block_of, leaf_blocks
from jmcmc.samplers.locality import Shares, rounds, sweep

# A one-dimensional walk takes about this many steps to forget where it was.
_TRIES = 4
_BEST_ACCEPTANCE = 0.44
_LOG_SCALES = -2.0, 18.0


class IntegerWalk(Sampler):
    """Metropolis on each entry of `jm.integer` leaves, with a scale of its own.

    Entries that are independent given the rest are accepted or rejected side by side. It is the
    default for such leaves when they have too many values to enumerate.
    """

    log_scales: PyTree = None
    tuning: bool = static(False, repr=False)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self._walk(key, target, state)[0]

    def _walk(self, key: jax.Array, target: Target, state: State) -> tuple[State, PyTree]:
        """The new state, and each entry's mean acceptance probability."""
        position, rates, total = state.position, [], Info.of(False, 0, 0)
        for number, log_scale in enumerate(jax.tree.leaves(self.log_scales)):
            own, leaf, put = block_of(target, position, number)
            leaf, info = _walk_leaf(random.fold(key, 0, number), own, leaf, jnp.exp(log_scale))
            position = put(leaf)
            rates.append(info.acceptance.reshape(leaf.shape) / _TRIES)
            faults = jnp.bitwise_or.reduce(info.faults)
            moves = Info.of(info.accepted.any(), rates[-1].mean(), _TRIES * leaf.size, faults)
            total = total.then(moves) if leaf.size else total
        state = state.replace(position=position, logdensity=target(position), info=total)
        return state, jax.tree.structure(position).unflatten(rates)

    def effort(self, target: Target, position: PyTree) -> int:
        blocks = leaf_blocks(target, position)
        return (_TRIES + 1) * sum(rounds(own, leaf) for own, leaf, _ in blocks)

    def describe(self) -> str:
        return "Metropolis, independent entries together"

    def missing(self) -> list[str]:
        return ["the scales of the integers' steps"] * (self.log_scales is None)

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        if not self.missing():
            return self
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), position)
        return self.replace(log_scales=zeros, tuning=True)

    def notes(self, target: Target, state: State) -> PyTree:
        return self.log_scales if self.tuning else None

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        if not self.tuning:
            return self.step(key, target, state), notes
        state, rates = self.replace(log_scales=notes)._walk(key, target, state)

        def nudged(log_scale: jax.Array, rate: jax.Array) -> jax.Array:
            gain = jnp.where(window.start < 0.5, 1.0, 0.2).astype(np.float32)
            return jnp.clip(log_scale + gain * (rate - _BEST_ACCEPTANCE), *_LOG_SCALES)

        return state, jax.tree.map(nudged, notes, rates)

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        if not self.tuning:
            return self, notes
        return self.replace(log_scales=jax.tree.map(lambda rows: rows.mean(0), notes)), notes

    def end_tuning(self) -> Self:
        return self.replace(tuning=False)


def _walk_leaf(key: jax.Array, target: Target, leaf: jax.Array, scale: jax.Array) -> Any:
    """The new leaf, and an `Info` of totals with a row for each entry."""
    entries = jnp.arange(leaf.size, dtype=np.uint32)

    def update(chosen: jax.Array, shares: Shares, carry: tuple[jax.Array, Info]) -> Any:
        def attempt(number: jax.Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
            old, old_shares, totals = loop
            noise = scale * random.normal(key, leaf.shape, stream=number)
            new = old + (jnp.sign(noise) * jnp.ceil(abs(noise))).astype(np.int32).astype(old.dtype)
            allowed = chosen & target.support.admits(new)
            new_shares = shares(jnp.where(allowed, new, old))
            log_ratios = jnp.where(allowed, new_shares - old_shares, -np.inf)
            keys = jax.vmap(random.fold, (None, 0, None))(key, entries, number)
            pair = _by_entry(old, old_shares), _by_entry(new, new_shares)
            moved = jax.vmap(accept_ratio)(keys, *pair, log_ratios.ravel())
            kept = moved.position.reshape(leaf.shape), moved.logdensity.reshape(leaf.shape)
            return *kept, totals.plus(moved.info)

        start = carry[0], shares(carry[0]), carry[1]
        new, _, totals = jax.lax.fori_loop(np.int32(0), np.int32(_TRIES), attempt, start)
        return new, totals

    return sweep(target, leaf, update, (leaf, Info.of(*np.zeros((4, leaf.size), np.int32))))


def _by_entry(leaf: jax.Array, shares: jax.Array) -> State:
    return State(leaf.ravel(), shares.ravel(), None, None)  # type: ignore[arg-type]
