"""Samplers made of samplers. One declares its children and their targets, and the rest follows."""

from collections.abc import Sequence
from typing import Self, cast

import jax

from jmcmc.core import callbacks
from jmcmc.core.adapter import (
    Adapter,
    Recorded,
    Reparameterising,
    Settings,
    Window,
    adapter_for,
    reparameterised,
    with_settings,
)
from jmcmc.core.sampler import Cost, Sampler, Traits
from jmcmc.core.state import State
from jmcmc.core.target import Block, Target, Undeclared, as_float
from jmcmc.pytree import PyTree, repeat_rows, static

# A state, and each child's adaptation state. Outside warm-up those are `None`.
Stepped = tuple[State, PyTree]


class Wrapper(Sampler):
    """A subclass gives `block`, `advance` and `init_adaptation`.

    Attributes:
        samplers: its children.
        rows: if it runs `copies` of them, each child's learned settings, with a row for each copy.
    """

    samplers: tuple[Sampler, ...]
    rows: tuple[Settings, ...] | None

    def children(self, position: PyTree) -> tuple[Sampler, ...]:
        """What `samplers` is once it is bound to such a position."""
        return self.samplers

    def block(self, index: int, target: Target, position: PyTree) -> Block:
        """What child `index` moves. By default, everything."""
        return Block(target, position, lambda value: value)

    def copies(self, target: Target, position: PyTree) -> list[int] | None:
        """How many copies of each child it runs, if each is to be tuned for itself."""
        return None

    def advance(
        self,
        key: jax.Array,
        target: Target,
        stepped: Stepped,
        adapters: Sequence[Adapter],
        window: Window,
    ) -> Stepped:
        """One step, in which each child moves through its adapter's `step`."""
        raise NotImplementedError

    def init_adaptation(self, target: Target, state: State, adapters: Sequence[Adapter]) -> PyTree:
        """A tuple of each adapter's `init`, on its child's own target and state."""
        raise NotImplementedError

    def blocks(self, target: Target, position: PyTree) -> list[tuple[Sampler, Block]]:
        """Each child with its block."""
        children = enumerate(self.children(position))
        return [(child, self.block(index, target, position)) for index, child in children]

    def child_rows(self, index: int) -> Settings:
        """The settings that the copies of child `index` have learned, if any."""
        return self.rows[index] if self.rows else {}

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        count, no_window = len(self.samplers), cast(Window, None)
        return self.advance(key, target, (state, (None,) * count), [Adapter()] * count, no_window)[
            0
        ]

    def bind(self, target: Target, position: PyTree) -> Self:
        pairs = self.blocks(target, position)
        if self.rows is not None:
            rows = [{len(x) for x in jax.tree.leaves(own)} for own in self.rows]
            copies = self.copies(target, position) or []
            if len(rows) != len(copies) or any(r - {n} for r, n in zip(rows, copies, strict=True)):
                raise ValueError(
                    f"This {self.traits().label} was tuned for a model of another structure. "
                    "Start a new run."
                )
        return self.replace(samplers=tuple(child.bind(*block[:2]) for child, block in pairs))

    def adapter(self) -> "WrapperAdapter":
        tuned = self.rows is not None
        return WrapperAdapter(tuple(Adapter() if tuned else adapter_for(c) for c in self.samplers))

    def traits(self) -> Traits:
        inner = [child.traits() for child in self.samplers]
        return Traits(
            type(self).__name__,
            reads_density=all(each.reads_density for each in inner),
            compares_densities=any(each.compares_densities for each in inner),
            uses_gradient=any(each.uses_gradient for each in inner),
            tempered=any(each.tempered for each in inner),
            statistics=shared_statistics([each.statistics for each in inner]),
        )

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        costs = [child.cost(*block[:2], chains) for child, block in self.blocks(target, position)]
        copies = self.copies(target, position) or [1] * len(costs)
        return Cost(
            sum(count * cost.evaluations for count, cost in zip(copies, costs, strict=True)),
            max(cost.warmup for cost in costs),
            any(cost.fills_device for cost in costs),
        )


class WrapperAdapter(Reparameterising):
    """An adapter for each child. If `by_row`, each has a row for each of that child's copies."""

    children: tuple[Adapter, ...]
    by_row: bool = static(False)

    def settings(self) -> Settings:
        learned = tuple(child.settings() for child in self.children)
        return {"rows" if self.by_row else "samplers": learned} if any(learned) else {}

    def missing(self, sampler: Sampler) -> list[str]:
        pairs = zip(self.children, cast(Wrapper, sampler).samplers, strict=True)
        return list(dict.fromkeys(name for own, child in pairs for name in own.missing(child)))

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        wrapper = cast(Wrapper, sampler)
        copies = wrapper.copies(target, position)
        target = target.replace(has_copies=target.has_copies or copies is not None)
        pairs = zip(self.children, wrapper.blocks(target, position), strict=True)
        children = [own.start(child, *block[:2]) for own, (child, block) in pairs]
        if copies is None:
            return self.replace(children=tuple(children))
        return self.replace(children=tuple(map(repeat_rows, children, copies)), by_row=True)

    def init(self, sampler: Sampler, target: Target, state: State) -> PyTree:
        return cast(Wrapper, sampler).init_adaptation(target, state, self.children)

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: PyTree,
        window: Window,
    ) -> Stepped:
        wrapper = cast(Wrapper, sampler)
        return wrapper.advance(key, target, (state, adaptation), self.children, window)

    def reparameterise(
        self, sampler: Sampler, target: Target, chains: Recorded, window: Window
    ) -> tuple[Self, Recorded]:
        if self.by_row:
            return self, chains

        def of_child(own: Adapter, pair: tuple[Sampler, Block], *rest: PyTree) -> PyTree:
            child, block = pair
            return reparameterised(
                own, child, block.target, Recorded(block.value, None, *rest), window
            )

        blocks = cast(Wrapper, sampler).blocks(target, chains.example)
        changed = map(of_child, self.children, blocks, chains.adaptation, chains.history)
        children, recorded = zip(*changed, strict=True)
        _, _, adaptation, history = zip(*recorded, strict=True)
        return self.replace(children=children), chains._replace(
            adaptation=adaptation, history=history
        )

    def end_window(
        self, sampler: Sampler, adaptation: PyTree, history: PyTree, window: Window
    ) -> tuple[Self, PyTree]:
        def of_child(child: Sampler, *arguments: PyTree) -> tuple[Adapter, PyTree]:
            def end(adapter: Adapter, own: PyTree, past: PyTree) -> tuple[Adapter, PyTree]:
                tuned = with_settings(child, adapter.settings())
                return adapter.end_window(tuned, own, past, window)

            if self.by_row and jax.tree.leaves(arguments[1]):
                return jax.vmap(end, (0, 1, 2), (0, 1))(*arguments)  # Rows follow the usual axes.
            return (arguments[0], arguments[1]) if self.by_row else end(*arguments)

        ended = map(of_child, cast(Wrapper, sampler).samplers, self.children, adaptation, history)
        children, adaptation = zip(*ended, strict=True)
        return self.replace(children=children), adaptation


def shared_statistics(each: Sequence[frozenset[str]]) -> frozenset[str]:
    """Those of several moves. Their `steps` are added up, so all must count leapfrog steps."""
    found = frozenset().union(*each)
    return found if all("n_steps" in names for names in each) else found - {"n_steps"}


def promote(sampler: Sampler, target: Target, position: PyTree) -> PyTree:
    """The position, with those undeclared integer leaves made floats that `sampler` moves so."""
    if not any(isinstance(support, Undeclared) for support, _ in target.leaves(position)):
        return position
    if isinstance(sampler, Wrapper):
        for index, child in enumerate(sampler.children(position)):
            own, value, put = sampler.block(index, target, position)
            position = jax.tree.map(
                lambda old, new: old if old.dtype == new.dtype else old.astype(new.dtype),
                position,
                put(promote(child, own, value)),
            )
        return position
    traits = sampler.traits()
    if traits.proposal is not None:
        return callbacks.promote_to_match(target, position, traits.proposal)
    return jax.tree.map(
        lambda x, s: as_float(x) if traits.unconstrained and isinstance(s, Undeclared) else x,
        position,
        target.support,
    )


def unconstrained_leaves(sampler: Sampler, target: Target, position: PyTree) -> PyTree:
    """For each leaf, whether `sampler` moves it all over its support, as a continuum."""
    if not isinstance(sampler, Wrapper):
        moves_so = sampler.traits().unconstrained
        return jax.tree.map(lambda _, s: moves_so and not s.is_discrete, position, target.support)
    found = jax.tree.map(lambda _: False, position)
    for child, (own, value, put) in sampler.blocks(target, position):
        answers = put(unconstrained_leaves(child, own, value))
        found = jax.tree.map(lambda so_far, answer: so_far or answer is True, found, answers)
    return found
