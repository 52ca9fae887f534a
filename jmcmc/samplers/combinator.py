"""Samplers made of samplers. Each part gets a target and fresh caches here, and nowhere else."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.pytree import PyTree
from jmcmc.core.sampler import Sampler, Verdict, Window, blank_info
from jmcmc.core.state import Info, State
from jmcmc.core.target import Block, Target

# A state and the notes of every part, which are `None` outside warm-up.
Walk = tuple[State, Any]


class Combinator(Sampler):
    """Subclasses say which block each part moves, and when."""

    samplers: tuple[Sampler, ...]

    def labels(self) -> list[str]:
        return [f"{number} {part.describe()}" for number, part in enumerate(self.samplers)]

    def block(self, index: int, target: Target, position: PyTree) -> Block:
        """What part `index` moves. By default, everything."""
        return Block(target, position, lambda value: value)

    def schedule(self, key: jax.Array, turns: list[Callable[..., Walk]], walk: Walk) -> Walk:
        """Take one step, by calling `turns[index](key, walk)` for parts of one's choice."""
        raise NotImplementedError

    def _each(self, target: Target, position: PyTree) -> list[tuple[Sampler, Block]]:
        return [(part, self.block(n, target, position)) for n, part in enumerate(self.samplers)]

    def _with(self, samplers: Any) -> Self:
        return self.replace(samplers=tuple(samplers))

    def _memories(self, memory: Any) -> tuple[Any, ...]:
        """Each part's own `state.memory`."""
        fits = type(memory) is tuple and len(memory) == len(self.samplers)
        return memory if fits else (None,) * len(self.samplers)

    def _entered(self, target: Target, state: State) -> Iterator[tuple[Sampler, Target, State]]:
        pairs = zip(self._each(target, state.position), self._memories(state.memory), strict=True)
        for (part, block), memory in pairs:
            yield part, block.target, enter(part, block, state.replace(memory=memory))

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self._advance(key, target, (state, (None,) * len(self.samplers)), None)[0]

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> Walk:
        return self._advance(key, target, (state, notes), window)

    def _advance(self, key: jax.Array, target: Target, walk: Walk, window: Window | None) -> Walk:
        def turn_of(index: int, label: str) -> Callable[..., Walk]:
            def turn(key: jax.Array, walk: Walk) -> Walk:
                state, notes = walk
                block = self.block(index, target, state.position)
                memories = list(self._memories(state.memory))
                inner = state.replace(memory=memories[index])
                moved, own = take_turn(
                    key, self.samplers[index], block, inner, notes[index], window
                )
                memories[index] = moved.memory
                parts = {**state.info.parts, label: state.info.parts[label].then(moved.info)}
                state = moved.replace(
                    info=state.info.replace(parts=parts), memory=_joined(memories)
                )
                return state, (*notes[:index], own, *notes[index + 1 :])

            return turn

        turns = [turn_of(index, label) for index, label in enumerate(self.labels())]
        state, notes = self.schedule(key, turns, (walk[0].replace(info=blank_info(self)), walk[1]))
        return state.replace(info=Info.combine(state.info.parts)), notes

    def init(self, target: Target, state: State) -> State:
        inners = [inner for _, _, inner in self._entered(target, state)]
        for inner in inners:
            state = state.flagged(inner.info.faults)
        return state.replace(memory=_joined([inner.memory for inner in inners]))

    def resume(self, memory: Any) -> Any:
        pairs = zip(self.samplers, self._memories(memory), strict=True)
        return _joined([part.resume(own) for part, own in pairs])

    def verdicts(self, memory: Any) -> Iterator[Verdict]:
        for part, own in zip(self.samplers, self._memories(memory), strict=True):
            yield from part.verdicts(own)

    def remarks(self, memory: Any) -> Iterator[str]:
        for part, own in zip(self.samplers, self._memories(memory), strict=True):
            yield from part.remarks(own)

    def bind(self, target: Target, position: PyTree) -> Self:
        return self._with(part.bind(*block[:2]) for part, block in self._each(target, position))

    def promote(self, target: Target, position: PyTree) -> PyTree:
        for index, part in enumerate(self.samplers):
            block = self.block(index, target, position)
            position = block.put(part.promote(block.target, block.value))
        return position

    @property
    def reads_target(self) -> bool:
        return all(part.reads_target for part in self.samplers)

    def roams(self, target: Target, position: PyTree) -> PyTree:
        found = super().roams(target, position)
        for index, (part, block) in enumerate(self._each(target, position)):
            _, so_far, put = self.block(index, target, found)
            found = put(jax.tree.map(max, so_far, part.roams(block.target, block.value)))
        return found

    def effort(self, target: Target, position: PyTree) -> int:
        return sum(part.effort(*block[:2]) for part, block in self._each(target, position))

    def parts(self) -> dict[str, Sampler]:
        return dict(zip(self.labels(), self.samplers, strict=True))

    def missing(self) -> list[str]:
        return [setting for part in self.samplers for setting in part.missing()]

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        pairs = self._each(target, position)
        return max(part.warmup_steps(*block[:2], chains) for part, block in pairs)

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        pairs = self._each(target, position)
        return self._with(part.begin_tuning(*block[:2]) for part, block in pairs)

    def notes(self, target: Target, state: State) -> tuple[Any, ...]:
        return tuple(part.notes(own, inner) for part, own, inner in self._entered(target, state))

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        triples = zip(self.samplers, notes, history, strict=True)
        samplers, notes = zip(
            *(part.pool(own, past, window) for part, own, past in triples), strict=True
        )
        return self._with(samplers), notes

    def end_tuning(self) -> Self:
        return self._with(part.end_tuning() for part in self.samplers)


def _joined(memories: list[Any]) -> tuple[Any, ...] | None:
    return None if all(memory is None for memory in memories) else tuple(memories)


def enter(sampler: Sampler, block: Block, state: State) -> State:
    """The state of one block, with its sampler's cache computed for the present conditional."""
    inner = State(
        block.value, state.logdensity, state.count, blank_info(sampler), None, state.memory
    )
    return sampler.init(block.target, inner)


def require_no_memory(sampler: Sampler, state: State, within: str) -> None:
    """For a combinator whose copies of `sampler` have nowhere to keep a `state.memory`."""
    if state.memory is not None:
        raise ValueError(
            f"{sampler.describe()} keeps a state.memory, which {within} would lose between steps. "
            "Use it alone, as a named Gibbs block, or in a Cycle or Mixture."
        )


def take_turn(
    key: jax.Array, sampler: Sampler, block: Block, state: State, notes: Any, window: Window | None
) -> Walk:
    """Move one block of `state`. The result has that move's `info`."""
    inner = enter(sampler, block, state)
    if window is None:
        inner = sampler.step(key, block.target, inner)
    else:
        inner, notes = sampler.explore(key, block.target, inner, notes, window)
    return inner.replace(position=block.put(inner.position), cache=None), notes


def in_order(key: jax.Array, turns: list[Callable[..., Any]], walk: Any, shuffle: bool) -> Any:
    """Give each of a few different functions a turn."""
    if shuffle and len(turns) > 1:
        return repeat(
            key, len(turns), lambda key, n, walk: jax.lax.switch(n, turns, key, walk), walk, True
        )
    for index, turn in enumerate(turns):
        walk = turn(random.fold(key, index), walk)
    return walk


def repeat(key: jax.Array, count: int, turn: Callable[..., Any], walk: Any, shuffle: bool) -> Any:
    """Call `turn(key, index, walk)` for each index below `count`, in one compiled loop."""

    def next_turn(done: jax.Array, loop: tuple[Any, Any]) -> tuple[Any, Any]:
        waiting, walk = loop
        index = done
        if shuffle:  # Fisher and Yates's shuffle, a card at a time.
            card = done + random.below(key, count - done, stream=done)
            index, waiting = waiting[card], waiting.at[card].set(waiting[done])
        return waiting, turn(random.fold(key, done), index, walk)

    waiting = jnp.arange(count, dtype=np.int32) if shuffle else None
    return jax.lax.fori_loop(np.int32(0), np.int32(count), next_turn, (waiting, walk))[1]
