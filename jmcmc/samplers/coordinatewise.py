"""Gibbs sampling one coordinate at a time, in one compiled loop for each leaf."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import PyTree, static, take
from jmcmc.core.sampler import Sampler, Window, holds_fresh_parts, moves
from jmcmc.core.state import Info, State
from jmcmc.core.support import real
from jmcmc.core.target import Target
from jmcmc.samplers.combinator import Walk, enter, in_order, repeat, require_no_memory, take_turn
from jmcmc.samplers.conditional import Conditional
from jmcmc.samplers.leaves import named_supports, refuse_permutation
from jmcmc.samplers.proposals import Proposal
from jmcmc.samplers.rows import pool_rows, repeated, with_row


class Coordinatewise(Sampler):
    """What `Gibbs(sampler)` makes.

    Attributes:
        sampler: as given.
        bound: a copy of it for each leaf, once the position is known.
        tuned: whether those hold a row of settings for each coordinate.
    """

    sampler: Any
    shuffle: bool = static()
    bound: tuple[Sampler, ...] | None = None
    tuned: bool = static(False)

    def _example(self, target: Target, position: PyTree, number: int) -> tuple[Target, Any]:
        """A stand-in for any coordinate of a leaf, for questions about shapes alone."""
        support, leaf = target.leaves(position)[number]
        support = support if support.is_entrywise else real
        return target.conditional(lambda _: position, support), np.zeros((), leaf.dtype)

    def _examples(self, target: Target, position: PyTree) -> list[tuple[Sampler, Target, Any]]:
        count = len(jax.tree.leaves(position))
        parts = self.bound or (self.sampler,) * count
        return [(part, *self._example(target, position, n)) for n, part in enumerate(parts)]

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return self._sweep(key, target, (state, (None,) * len(self.bound or ())), None)[0]

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> Walk:
        return self._sweep(key, target, (state, notes), window)

    def _sweep(self, key: jax.Array, target: Target, walk: Walk, window: Window | None) -> Walk:
        sizes = _sizes(target, walk[0].position)

        def turn_of(number: int, sampler: Sampler) -> Callable[..., Walk]:
            def turn(key: jax.Array, walk: Walk) -> Walk:
                state, notes = walk
                free, inner, leave = _freed(target, state, number)

                def update(key: jax.Array, index: jax.Array, walk: Walk) -> Walk:
                    state, rows = walk
                    block = free.entry(state.position, number, index)
                    own = take(sampler, index) if self.tuned else sampler
                    moved, row = take_turn(key, own, block, state, take(rows, index), window)
                    require_no_memory(own, moved, "Gibbs by coordinate")
                    rows = with_row(rows, index, row)
                    return moved.replace(info=state.info.plus(moved.info)), rows

                inner, own = repeat(
                    key, sizes[number], update, (inner, notes[number]), self.shuffle
                )
                return leave(inner), (*notes[:number], own, *notes[number + 1 :])

            return turn

        turns = [turn_of(n, part) for n, part in enumerate(self.bound or ()) if sizes[n]]
        walk = walk[0].replace(info=Info.of(False, 0, 0)), walk[1]
        state, notes = in_order(key, turns, walk, self.shuffle)
        info = state.info.replace(acceptance=state.info.acceptance / sum(sizes))
        return state.replace(info=info), notes

    def promote(self, target: Target, position: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(position)
        dtypes = [part.promote(*rest).dtype for part, *rest in self._examples(target, position)]
        pairs = zip(leaves, dtypes, strict=True)
        return structure.unflatten(
            leaf if leaf.dtype == to else leaf.astype(to) for leaf, to in pairs
        )

    def bind(self, target: Target, position: PyTree) -> Self:
        if self.bound is not None:
            return self
        inner = [part for _, part, _ in moves(self.sampler)]
        if any(isinstance(part, Conditional) for part in inner):
            raise ValueError(
                "Gibbs(Conditional(draw)) cannot tell draw which coordinate to update. Name the "
                "blocks: Gibbs({'a': Conditional(draw_a), 'b': Conditional(draw_b)})."
            )
        for name, support in named_supports(target, position):
            refuse_permutation(self, name, support)
            if not support.is_entrywise and any(isinstance(part, Proposal) for part in inner):
                raise ValueError(
                    f"The entries of {name} constrain each other, so your proposal cannot move "
                    "one alone. Give that leaf a block of its own."
                )
        bound = tuple(part.bind(*rest) for part, *rest in self._examples(target, position))
        return self.replace(sampler=None, bound=bound)

    def _any(self) -> Sampler:
        return self.bound[0] if self.bound else self.sampler

    @property
    def reads_target(self) -> bool:
        return self._any().reads_target

    def describe(self) -> str:
        return f"{self._any().describe()}, by coordinate"

    def missing(self) -> list[str]:
        return self._any().missing()

    def adopt(self, tuned: Sampler) -> Self:
        if not self.missing() or holds_fresh_parts(self):
            return self
        return tuned  # type: ignore[return-value]

    def roams(self, target: Target, position: PyTree) -> PyTree:
        answers = [part.roams(*rest) for part, *rest in self._examples(target, position)]
        return jax.tree.structure(position).unflatten(answers)

    def effort(self, target: Target, position: PyTree) -> int:
        pairs = zip(_sizes(target, position), self._examples(target, position), strict=True)
        return sum(size * part.effort(*rest) for size, (part, *rest) in pairs)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        examples = self._examples(target, position)
        return max(part.warmup_steps(own, value, chains) for part, own, value in examples)

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        if not self.missing():
            return self

        pairs = zip(_sizes(target, position), self._examples(target, position), strict=True)
        bound = tuple(repeated(part.begin_tuning(*rest), size) for size, (part, *rest) in pairs)
        return self.replace(bound=bound, tuned=True)

    def notes(self, target: Target, state: State) -> tuple[Any, ...]:
        def of_leaf(number: int, sampler: Sampler, size: int) -> Any:
            free, inner, _ = _freed(target, state, number)

            def of_entry(index: jax.Array) -> Any:
                own, block = take(sampler, index), free.entry(inner.position, number, index)
                return own.notes(block.target, enter(own, block, inner))

            return jax.lax.map(of_entry, jnp.arange(size)) if self.tuned and size else None

        sizes = _sizes(target, state.position)
        return tuple(of_leaf(n, part, sizes[n]) for n, part in enumerate(self.bound or ()))

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        pool = functools.partial(pool_rows, window=window)
        bound, notes = zip(*map(pool, self.bound or (), notes, history), strict=True)
        return self.replace(bound=bound), notes

    def end_tuning(self) -> Self:
        return self.replace(bound=tuple(part.end_tuning() for part in self.bound or ()))


def _sizes(target: Target, position: PyTree) -> list[int]:
    return [math.prod(s.free_shape(leaf.shape)) for s, leaf in target.leaves(position)]


def _freed(target: Target, state: State, number: int) -> tuple[Target, State, Callable[..., State]]:
    """The same problem with leaf `number` free to move an entry at a time, and the way back.

    A simplex has no such entries, so the leaf becomes its unconstrained coordinates.
    """
    support, leaf = target.leaves(state.position)[number]
    if support.is_entrywise:
        return target, state, lambda state: state
    structure = jax.tree.structure(state.position)

    def swapped(tree: PyTree, new: Any) -> PyTree:
        parts = structure.flatten_up_to(tree)
        return structure.unflatten([*parts[:number], new, *parts[number + 1 :]])

    def constrained(free: PyTree) -> tuple[PyTree, jax.Array]:
        value, log_jacobian = support.constrain(jax.tree.leaves(free)[number])
        return swapped(free, value), log_jacobian

    def logdensity(free: PyTree) -> jax.Array:
        position, log_jacobian = constrained(free)
        return target.evaluate(position, state.position)[1] + log_jacobian

    def leave(inner: State) -> State:
        position, log_jacobian = constrained(inner.position)
        return inner.replace(position=position, logdensity=inner.logdensity - log_jacobian)

    free = swapped(state.position, support.unconstrain(leaf))
    inner = state.replace(position=free, logdensity=state.logdensity + constrained(free)[1])
    return (
        target.replace(logdensity=logdensity, support=swapped(target.support, real)),
        inner,
        leave,
    )
