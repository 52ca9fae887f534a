"""A random walk for each of many integers, such as latent counts, that moves them together."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation import schedule
from jmcmc.core import random
from jmcmc.core.accept import accept_ratio
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Cost, Sampler, Traits
from jmcmc.core.state import Info, State
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.leaves import block_of, leaf_blocks
from jmcmc.samplers.locality import Shares, rounds, sweep

# A one-dimensional walk takes about this many steps to forget where it was.
_TRIES = 4
_BEST_ACCEPTANCE = 0.44  # in one dimension (Gelman, Roberts and Gilks 1996)
# Below these every step is 1, and above them a step could overflow int32.
_LOG_SCALES = -2.0, 18.0


class IntegerWalk(Sampler):
    """Metropolis on each entry of `jm.integer` leaves, with a scale of its own.

    Entries that are independent given the rest are accepted or rejected side by side. It is the
    default for such leaves when they have too many values to enumerate.
    """

    log_scales: PyTree = None

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self.walk(key, target, state)[0]

    def walk(self, key: jax.Array, target: Target, state: State) -> tuple[State, PyTree]:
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

    def adapter(self) -> Adapter:
        return _Scales()

    def traits(self) -> Traits:
        return Traits("Metropolis, independent entries together")

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        blocks = leaf_blocks(target, position)
        return Cost((_TRIES + 1) * sum(rounds(own, leaf) for own, leaf, _ in blocks))


class _Scales(Adapter):
    """Each chain moves each entry's log scale towards the best acceptance. Windows average them."""

    log_scales: PyTree = None

    def settings(self) -> Settings:
        return {"log_scales": self.log_scales}

    def missing(self, sampler: Sampler) -> list[str]:
        return ["the scales of the integers' steps"]

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        return type(self)(jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), position))

    def init(self, sampler: Sampler, target: Target, state: State) -> PyTree:
        return self.log_scales

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: PyTree,
        window: Window,
    ) -> tuple[State, PyTree]:
        state, rates = IntegerWalk(adaptation).walk(key, target, state)
        gain = jnp.where(window.start < schedule.POOLED_FROM, 1.0, 0.2).astype(np.float32)

        def updated(log_scale: jax.Array, rate: jax.Array) -> jax.Array:
            return jnp.clip(log_scale + gain * (rate - _BEST_ACCEPTANCE), *_LOG_SCALES)

        return state, jax.tree.map(updated, adaptation, rates)

    def end_window(
        self, sampler: Sampler, adaptation: PyTree, history: PyTree, window: Window
    ) -> tuple[Self, PyTree]:
        return type(self)(jax.tree.map(lambda rows: rows.mean(0), adaptation)), adaptation


def _walk_leaf(
    key: jax.Array, target: Target, leaf: jax.Array, scale: jax.Array
) -> tuple[jax.Array, Info]:
    """The new leaf, and an `Info` of totals with a row for each entry."""
    entries = jnp.arange(leaf.size, dtype=np.uint32)

    def update(
        chosen: jax.Array, shares: Shares, carry: tuple[jax.Array, Info]
    ) -> tuple[jax.Array, Info]:
        def attempt(
            number: jax.Array, loop: tuple[jax.Array, jax.Array, Info]
        ) -> tuple[jax.Array, jax.Array, Info]:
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
