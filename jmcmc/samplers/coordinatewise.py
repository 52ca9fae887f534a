"""Gibbs sampling one coordinate at a time, in one compiled loop for each leaf."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.adapter import Adapter, Window, with_settings
from jmcmc.core.sampler import Sampler, Traits, samplers_in
from jmcmc.core.state import Info, State
from jmcmc.core.support import real
from jmcmc.core.target import Block, Target
from jmcmc.core.wrapper import Stepped, Wrapper
from jmcmc.pytree import PyTree, static, take, with_row
from jmcmc.samplers.combinator import Turn, enter, in_order, repeat, require_no_memory, take_turn
from jmcmc.samplers.leaves import block_of, named_supports, refuse_permutation


class Coordinatewise(Wrapper):
    """What `Gibbs(sampler)` makes. It has a child for each leaf, and a copy for each coordinate."""

    shuffle: bool = static()

    def __init__(self, sampler: Sampler, shuffle: bool) -> None:
        vars(self).update(samplers=(sampler,), rows=None, shuffle=shuffle)

    def children(self, position: PyTree) -> tuple[Sampler, ...]:
        count = len(jax.tree.leaves(position))
        return self.samplers if len(self.samplers) == count else self.samplers[:1] * count

    def block(self, index: int, target: Target, position: PyTree) -> Block:
        """A stand-in for any coordinate of a leaf, for questions about shapes alone."""
        own, leaf, put = block_of(target, position, index)
        support = own.support if own.support.is_entrywise else real
        return Block(target.conditional(lambda _: position, support), np.zeros((), leaf.dtype), put)

    def copies(self, target: Target, position: PyTree) -> list[int]:
        return [math.prod(s.free_shape(leaf.shape)) for s, leaf in target.leaves(position)]

    def _copy(self, number: int, index: jax.Array) -> Sampler:
        return with_settings(self.samplers[number], take(self.child_rows(number), index))

    def advance(
        self,
        key: jax.Array,
        target: Target,
        stepped: Stepped,
        adapters: Sequence[Adapter],
        window: Window,
    ) -> Stepped:
        sizes = self.copies(target, stepped[0].position)

        def turn_of(number: int) -> Turn:
            def turn(key: jax.Array, stepped: Stepped) -> Stepped:
                state, adaptation = stepped
                free, inner, leave = _freed(target, state, number)

                def update(key: jax.Array, index: jax.Array, stepped: Stepped) -> Stepped:
                    state, rows = stepped
                    block, copy = (
                        free.entry(state.position, number, index),
                        self._copy(number, index),
                    )
                    adapter, row = take((adapters[number], rows), index)
                    moved, row = take_turn(key, copy, adapter, block, (state, row), window)
                    require_no_memory(copy, moved, "Gibbs by coordinate")
                    return moved.replace(info=state.info.plus(moved.info)), with_row(
                        rows, index, row
                    )

                inner, own = repeat(
                    key, sizes[number], update, (inner, adaptation[number]), self.shuffle
                )
                return leave(inner), (*adaptation[:number], own, *adaptation[number + 1 :])

            return turn

        turns = [turn_of(number) for number, size in enumerate(sizes) if size]
        blank = stepped[0].replace(info=Info.of(False, 0, 0))
        state, adaptation = in_order(key, turns, (blank, stepped[1]), self.shuffle)
        info = state.info.replace(acceptance=state.info.acceptance / sum(sizes))
        return state.replace(info=info), adaptation

    def init_adaptation(self, target: Target, state: State, adapters: Sequence[Adapter]) -> PyTree:
        def of_leaf(number: int, size: int) -> PyTree:
            free, inner, _ = _freed(target, state, number)

            def of_entry(index: jax.Array) -> PyTree:
                block, copy = free.entry(inner.position, number, index), self._copy(number, index)
                return take(adapters[number], index).init(
                    copy, block.target, enter(copy, block, inner)
                )

            is_tuned = size and jax.tree.leaves(adapters[number])
            return jax.lax.map(of_entry, jnp.arange(size)) if is_tuned else None

        return tuple(of_leaf(*pair) for pair in enumerate(self.copies(target, state.position)))

    def bind(self, target: Target, position: PyTree) -> Self:
        inner = [part.traits() for part in samplers_in(self.samplers[0])]
        if whole := [traits.label for traits in inner if traits.whole_block]:
            raise ValueError(
                f"Gibbs({whole[0]}(draw)) cannot tell draw which coordinate to update. Name the "
                "blocks: Gibbs({'a': Conditional(draw_a), 'b': Conditional(draw_b)})."
            )
        for name, support in named_supports(target, position):
            refuse_permutation(self, name, support)
            if not support.is_entrywise and any(traits.proposal for traits in inner):
                raise ValueError(
                    f"The entries of {name} constrain each other, so your proposal cannot move "
                    "one alone. Give that leaf a block of its own."
                )
        return super().bind(target, position)

    def traits(self) -> Traits:
        label = with_settings(self.samplers[0], self.child_rows(0)).traits().label
        return super().traits()._replace(label=f"{label}, by coordinate")


def _freed(target: Target, state: State, number: int) -> tuple[Target, State, Callable[..., State]]:
    """The same problem with leaf `number` free to move an entry at a time, and the way back.

    A simplex has no such entries, so the leaf becomes its unconstrained coordinates.
    """
    support, leaf = target.leaves(state.position)[number]
    if support.is_entrywise:
        return target, state, lambda state: state
    structure = jax.tree.structure(state.position)

    def swapped(tree: PyTree, new: PyTree) -> PyTree:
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
