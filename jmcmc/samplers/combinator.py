"""Wrappers whose children take turns. Each gets its target and fresh caches here alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.adapter import Adapter, Window
from jmcmc.core.check import Check
from jmcmc.core.sampler import Sampler, Traits, blank_info
from jmcmc.core.state import Info, Memory, State, resumed
from jmcmc.core.target import Block, Target
from jmcmc.core.wrapper import Stepped, Wrapper
from jmcmc.pytree import PyTree

T = TypeVar("T")
Turn = Callable[[jax.Array, Stepped], Stepped]


class Memories(Memory):
    """Each child's own `state.memory`."""

    each: tuple[PyTree, ...]

    def resume(self, earlier: PyTree) -> PyTree:
        if not isinstance(earlier, Memories) or len(earlier.each) != len(self.each):
            return None
        return _joined(list(map(resumed, self.each, earlier.each)))


class Combinator(Wrapper):
    """Subclasses say which `block` each child moves, and in what `order`."""

    def labels(self) -> list[str]:
        return [f"{number} {child.traits().label}" for number, child in enumerate(self.samplers)]

    def order(self, key: jax.Array, turns: list[Turn], stepped: Stepped) -> Stepped:
        """Take one step, by calling `turns[index](key, stepped)` for children of one's choice."""
        raise NotImplementedError

    def advance(
        self,
        key: jax.Array,
        target: Target,
        stepped: Stepped,
        adapters: Sequence[Adapter],
        window: Window,
    ) -> Stepped:
        def turn_of(index: int, label: str) -> Turn:
            def turn(key: jax.Array, stepped: Stepped) -> Stepped:
                state, adaptation = stepped
                block, memories = (
                    self.block(index, target, state.position),
                    self._memories(state.memory),
                )
                inner = state.replace(memory=memories[index]), adaptation[index]
                moved, own = take_turn(
                    key, self.samplers[index], adapters[index], block, inner, window
                )
                memories[index] = moved.memory
                parts = {**state.info.parts, label: state.info.parts[label].then(moved.info)}
                state = moved.replace(
                    info=state.info.replace(parts=parts), memory=_joined(memories)
                )
                return state, (*adaptation[:index], own, *adaptation[index + 1 :])

            return turn

        turns = [turn_of(index, label) for index, label in enumerate(self.labels())]
        blank = stepped[0].replace(info=blank_info(self))
        state, adaptation = self.order(key, turns, (blank, stepped[1]))
        return state.replace(info=Info.combine(state.info.parts)), adaptation

    def init(self, target: Target, state: State) -> State:
        inners = [inner for _, _, inner in self._entered(target, state)]
        for inner in inners:
            state = state.flagged(inner.info.faults)
        return state.replace(memory=_joined([inner.memory for inner in inners]))

    def init_adaptation(self, target: Target, state: State, adapters: Sequence[Adapter]) -> PyTree:
        pairs = zip(adapters, self._entered(target, state), strict=True)
        return tuple(adapter.init(*entered) for adapter, entered in pairs)

    def traits(self) -> Traits:
        return super().traits()._replace(parts=dict(zip(self.labels(), self.samplers, strict=True)))

    def report(self, memory: PyTree) -> Iterator[Check]:
        for label, child, own in zip(
            self.labels(), self.samplers, self._memories(memory), strict=True
        ):
            for check in child.report(own):
                yield check.replace(block=f"{label} / {check.block}" if check.block else label)

    def _memories(self, memory: Memories | None) -> list[PyTree]:
        return list(memory.each) if memory else [None] * len(self.samplers)

    def _entered(self, target: Target, state: State) -> Iterator[tuple[Sampler, Target, State]]:
        pairs = zip(self.blocks(target, state.position), self._memories(state.memory), strict=True)
        for (child, block), memory in pairs:
            yield child, block.target, enter(child, block, state.replace(memory=memory))


def _joined(memories: list[PyTree]) -> Memories | None:
    return None if all(memory is None for memory in memories) else Memories(tuple(memories))


def enter(sampler: Sampler, block: Block, state: State) -> State:
    """The state of one block, with its sampler's cache computed for the present conditional."""
    inner = State(
        block.value, state.logdensity, state.count, blank_info(sampler), None, state.memory
    )
    return sampler.init(block.target, inner)


def require_no_memory(sampler: Sampler, state: State, within: str) -> None:
    """For a wrapper whose copies of `sampler` have nowhere to keep a `state.memory`."""
    if state.memory is not None:
        raise ValueError(
            f"{sampler.traits().label} keeps a state.memory, which {within} would lose between "
            "steps. Use it alone, as a named Gibbs block, or in a Cycle or Mixture."
        )


def take_turn(
    key: jax.Array,
    sampler: Sampler,
    adapter: Adapter,
    block: Block,
    stepped: Stepped,
    window: Window,
) -> Stepped:
    """Move one block of a state. The result has that move's `info`."""
    inner = enter(sampler, block, stepped[0])
    inner, adaptation = adapter.step(sampler, key, block.target, inner, stepped[1], window)
    return inner.replace(position=block.put(inner.position), cache=None), adaptation


def in_order(key: jax.Array, turns: list[Turn], carry: Stepped, shuffle: bool) -> Stepped:
    """Give each of a few different functions a turn."""
    if shuffle and len(turns) > 1:
        return repeat(
            key, len(turns), lambda key, n, carry: jax.lax.switch(n, turns, key, carry), carry, True
        )
    for index, turn in enumerate(turns):
        carry = turn(random.fold(key, index), carry)
    return carry


def repeat(key: jax.Array, count: int, turn: Callable[..., T], carry: T, shuffle: bool) -> T:
    """Call `turn(key, index, carry)` for each index below `count`, in one compiled loop."""

    def next_turn(done: jax.Array, loop: tuple[PyTree, T]) -> tuple[PyTree, T]:
        waiting, carry = loop
        index = done
        if shuffle:  # Fisher and Yates's shuffle, a card at a time.
            card = done + random.below(key, count - done, stream=done)
            index, waiting = waiting[card], waiting.at[card].set(waiting[done])
        return waiting, turn(random.fold(key, done), index, carry)

    waiting = jnp.arange(count, dtype=np.int32) if shuffle else None
    return jax.lax.fori_loop(np.int32(0), np.int32(count), next_turn, (waiting, carry))[1]
