"""Moves of two discrete entries at once, for entries that a sum ties together."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.accept import faults_of
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Cost, Sampler, Traits
from jmcmc.core.state import Info, State
from jmcmc.core.support import Discrete, Integer, Support
from jmcmc.core.support.countable import LargeDiscrete
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, is_float, namespace, select
from jmcmc.samplers.leaves import block_of
from jmcmc.samplers.locality.sums import Sums

# Each entry leads so many moves in each grouping, which leaves successive draws nearly independent.
_SWEEPS = 4
# A bracket spans this many mean jumps. One much wider could overflow the model's own integers.
_WIDTH, _WIDEST = 8, 2**24
# A move that fails may only have had the wrong partner, so it says less about the scale.
_GAIN, _GAIN_ON_FAILURE = 0.1, 0.01
# A bracket takes about this many evaluations to shrink.
_SHRINKS = 2
Pair = tuple[jax.Array, jax.Array]
# A direction, and the least and greatest multiples of it that may be taken.
Line = tuple[jax.Array, Pair]


class Pairs(Sampler):
    """Slice sampling (Neal 2003) along lines on which at most two entries change.

    Each entry in turn takes a random partner from its group. Mostly, one gains what the other
    loses, or the two swap values. Now and then both go the same way, or one goes alone.

    Attributes:
        groups: a label for each entry of the block, in a row for each way of grouping them.
        jumps: each entry's mean jump, in a row for transfers and one for moves that change a sum.
    """

    groups: Any
    jumps: Any = None

    @classmethod
    def within(cls, sums: Sums, target: Target, position: PyTree, numbers: tuple[int, ...]) -> Self:
        """For the block of these leaves. Entries that are in the same sum form a group."""
        return cls(_groups(sums, target, position, numbers))

    def untuned(self) -> Self:
        """A copy that needs no warm-up, for entries with a few values."""
        return self.replace(jumps=np.ones((2, self.groups.shape[1]), np.float32))

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self.sweep(key, target, state)[0]

    def sweep(self, key: jax.Array, target: Target, state: State) -> tuple[State, jax.Array]:
        """The new state, and `jumps` moved towards the jumps that were made."""
        start, low, high, position_at = _Vector.of(ascending(target), state.position)
        groups, jumps, size = jnp.asarray(self.groups), jnp.asarray(self.jumps), len(start)
        widths = jnp.minimum(_WIDTH * jumps, _WIDEST).astype(np.int32)

        # An entry that varies widely can go far only with another that does.
        weights = jumps[0] ** 2

        def move(turn: jax.Array, loop: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            (state, jumps), own = loop, random.fold(key, turn)
            x, (done, first) = state.position, jnp.divmod(turn, size)
            second = _partner(own, groups[done % len(groups)], first, weights)
            # Of eight kinds: one alone, both the same way, three of transfer and three of swap.
            kind = jnp.where(first == second, 0, random.below(own, 8, stream=1))
            swaps, row = kind > 4, (kind < 2).astype(np.int32)
            sign = jnp.where(kind < 2, kind, -1).astype(x.dtype)
            line = _bracket(own, widths[row, first], x, low, high, (first, second), sign)
            direction, ends = select(swaps, _swap(x, low, high, (first, second)), line)
            state = _slice(own, lambda x: target(position_at(x)), state, direction, ends)
            jump, old = abs(state.position[first] - x[first]), jumps[row, first]
            gain = jnp.where(swaps, 0, jnp.where(jump == 0, _GAIN_ON_FAILURE, _GAIN))
            new = (old + gain * (jnp.maximum(jump, 1) - old)).astype(old.dtype)
            return state, jumps.at[row, first].set(new)

        state = state.replace(position=start, info=Info.of(True, 1, 0))
        turns = np.int32(_SWEEPS * groups.size)
        state, jumps = jax.lax.fori_loop(np.int32(0), turns, move, (state, jumps))
        return state.replace(position=position_at(state.position)), jumps

    def adapter(self) -> Adapter:
        return _Jumps()

    def traits(self) -> Traits:
        return Traits("Pairs", moves_pairs=True)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(_SWEEPS * self.groups.size * _SHRINKS, 200)


class _Jumps(Adapter):
    """Each chain keeps a running mean of each entry's jumps. Windows average them."""

    jumps: Any = None

    def settings(self) -> Settings:
        return {"jumps": self.jumps}

    def missing(self, sampler: Sampler) -> list[str]:
        return ["the scales of the integers' steps"]

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        return type(self)(np.ones((2, target.dimension(position)), np.float32))

    def init(self, sampler: Sampler, target: Target, state: State) -> PyTree:
        return self.jumps

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: PyTree,
        window: Window,
    ) -> tuple[State, PyTree]:
        assert isinstance(sampler, Pairs)
        return sampler.replace(jumps=adaptation).sweep(key, target, state)

    def end_window(
        self, sampler: Sampler, adaptation: PyTree, history: PyTree, window: Window
    ) -> tuple[Self, PyTree]:
        return type(self)(adaptation.mean(0)), adaptation


def ascending(target: Target) -> Target:
    """The same target with listed values in order, so that evenly spaced ones add up like ranks."""

    def ordered(support: Support) -> Support:
        if isinstance(support, LargeDiscrete):
            support = support.replace(order=np.arange(support.count, dtype=np.int32))
        if isinstance(support, Discrete):
            return support.replace(values=namespace(support.values).sort(support.values))
        return support

    supports = jax.tree.map(ordered, target.support, is_leaf=lambda s: isinstance(s, Support))
    return target.replace(support=supports)


class _Vector(NamedTuple):
    """A position's entries as whole numbers, with ranks for listed values; and the way back."""

    entries: jax.Array
    low: jax.Array
    high: jax.Array
    position_at: Callable[[jax.Array], PyTree]

    @classmethod
    def of(cls, target: Target, position: PyTree) -> Self:
        pairs: list[tuple[Any, Any]] = [(s, x) for s, x in target.leaves(position) if x.size]
        dtype = jnp.result_type(int)

        def columns(support: Any, leaf: jax.Array) -> list[jax.Array]:
            parts = (
                (leaf, *_bounds(support, leaf, dtype))
                if isinstance(support, Integer)
                else (support.rank(leaf), 0, support.count - 1)
            )
            return [jnp.broadcast_to(x, leaf.shape).astype(dtype).ravel() for x in parts]

        def position_at(entries: jax.Array) -> PyTree:
            parts = jax.lax.split(entries, [leaf.size for _, leaf in pairs])
            new = (
                (x if isinstance(s, Integer) else s.value(x)).astype(old.dtype).reshape(old.shape)
                for (s, old), x in zip(pairs, parts, strict=True)
            )
            return jax.tree.map(lambda leaf: next(new) if leaf.size else leaf, position)

        entries, low, high = map(jnp.concatenate, zip(*(columns(*p) for p in pairs), strict=True))
        return cls(entries, low, high, position_at)


def _bounds(support: Integer, leaf: jax.Array, dtype: np.dtype) -> tuple[Any, Any]:
    """An open end is as far as both the leaf's dtype and `dtype` hold whole numbers."""
    if support.low is not None and support.high is not None:
        return support.low, support.high
    most = 2 ** (jnp.finfo(leaf.dtype).nmant + 1) if is_float(leaf) else np.iinfo(leaf.dtype).max
    most = min(most, np.iinfo(dtype).max)
    low, high = support.low, support.high
    return -most if low is None else low, most if high is None else high


def _partner(key: jax.Array, groups: jax.Array, entry: jax.Array, weights: jax.Array) -> jax.Array:
    """Any entry of the same group, itself included."""
    totals = jnp.cumsum((groups == groups[entry]) * weights)
    return (totals < random.uniform(key) * totals[-1]).sum(dtype=np.int32)


def _bracket(
    key: jax.Array,
    width: jax.Array,
    x: jax.Array,
    low: jax.Array,
    high: jax.Array,
    pair: Pair,
    sign: jax.Array,
) -> Line:
    """The second entry goes `sign` times as far as the first. Placed at random, on the support."""
    least = -random.below(key, width, stream=2).astype(x.dtype)
    ends = least, least + width - 1
    for entry, rate in zip(pair, (jnp.ones_like(sign), sign), strict=True):
        # The room to each bound, in an order of operations that cannot overflow.
        down = x[entry] - (jnp.maximum(low[entry] + _WIDEST, x[entry]) - _WIDEST)
        up = jnp.minimum(high[entry] - _WIDEST, x[entry]) + _WIDEST - x[entry]
        back, forth = select(rate < 0, (up, down), (down, up))
        ends = select(rate == 0, ends, (jnp.maximum(ends[0], -back), jnp.minimum(ends[1], forth)))
    entries = jnp.arange(len(x))
    return (entries == pair[0]) + sign * (entries == pair[1]), ends


def _swap(x: jax.Array, low: jax.Array, high: jax.Array, pair: Pair) -> Line:
    """A line of two points, or of one if the swap changes nothing or leaves the support."""
    (first, second), entries = pair, jnp.arange(len(x))
    gap = x[second] - x[first]
    is_allowed = gap != 0
    for entry, other in (pair, pair[::-1]):
        is_allowed &= (low[entry] <= x[other]) & (x[other] <= high[entry])
    direction = gap * (entries == first) - gap * (entries == second)
    return direction, (0 * gap, is_allowed.astype(x.dtype))


def _slice(
    key: jax.Array,
    logdensity: Callable[[jax.Array], jax.Array],
    state: State,
    direction: jax.Array,
    ends: Pair,
) -> State:
    """Try multiples of `direction` between `ends`, other than 0, until one is in the slice."""
    depth = random.exponential(key, dtype=state.logdensity.dtype)

    def attempt(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        low, high, tries, state = loop
        step = low + random.below(key, high - low, stream=tries + 3)
        step += step >= 0
        position = state.position + step * direction
        height = logdensity(position)
        faults = faults_of(height)
        inside = (faults == 0) & (height - state.logdensity + depth >= 0)
        low = jnp.where(inside, 0, jnp.where(step < 0, step + 1, low))
        high = jnp.where(inside, 0, jnp.where(step > 0, step - 1, high))
        state = select(inside, state.replace(position=position, logdensity=height), state)
        return low, high, tries + 1, state.replace(info=state.info.plus(Info.of(0, 0, 1, faults)))

    return jax.lax.while_loop(lambda loop: loop[0] < loop[1], attempt, (*ends, 0, state))[-1]


@functools.partial(jax.jit, static_argnames=("sums", "numbers"))
def _groups(sums: Sums, target: Target, position: PyTree, numbers: tuple[int, ...]) -> jax.Array:
    """For each array of sums, the first that each entry changes. -1 is for none."""
    own, value, put = block_of(target, position, numbers)
    entries, low, high, position_at = _Vector.of(own, value)
    base = jnp.clip(0 * entries, low, high)
    before = sums.at(target, put(position_at(base)))

    def first_changed(entry: jax.Array) -> jax.Array:
        def changes(shift: jax.Array) -> list[jax.Array]:
            moved = jnp.clip(base + (jnp.arange(len(base)) == entry) * shift, low, high)
            after = sums.at(target, put(position_at(moved)))
            return [new != old for new, old in zip(after, before, strict=True)]

        changed = [rows.any(0) for rows in jax.vmap(changes)(jnp.array([-1, 1, 2, 3, 4]))]
        return jnp.stack([jnp.where(row.any(), row.argmax(), -1) for row in changed])

    return jax.lax.map(first_changed, jnp.arange(len(base))).T.astype(np.int32)
