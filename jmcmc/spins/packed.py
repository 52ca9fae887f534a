"""The Ising model on a lattice, with up to 32 spins to a word, for couplings of one size."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core import random
from jmcmc.pytree import is_traced, static
from jmcmc.spins import coins
from jmcmc.spins.forms import Form, Unchecked
from jmcmc.spins.lattices import Lattice
from jmcmc.spins.layout import Layout, Words
from jmcmc.spins.model import METROPOLIS_TURNS, SpinModel, flip_chance


@dataclass(frozen=True)
class Packing:
    """What the packed program for a model has to cover."""

    layout: Layout
    mixed_signs: bool
    missing_bonds: bool
    has_field: bool

    @classmethod
    def of(cls, model: SpinModel) -> Self | None:
        """`None` unless the sides are even, the field uniform and each coupling -J, 0 or J."""
        graph, coupling, field = model.graph, model.coupling, model.field
        if not isinstance(graph, Lattice) or graph.given_colouring is not None or field.ndim:
            return None
        if any(side % 2 for side in graph.shape) or (coupling.ndim and is_traced(coupling)):
            return None
        sizes = abs(np.asarray(coupling)) if coupling.ndim else np.ones(())
        if ((sizes != sizes.max()) & (sizes != 0)).any():
            return None
        missing_bonds = not (all(graph.periodic) and sizes.all())
        has_field = is_traced(field) or bool(np.asarray(field))
        return cls(Layout.of(graph.shape), coupling.ndim > 0, missing_bonds, has_field)

    def apply(self, model: SpinModel, dtype: DTypeLike) -> "Packed":
        """`model` over words, which stand for spins of this dtype."""
        with jax.ensure_compile_time_eval():
            return _pack_model(model, self, np.dtype(dtype))


class Packed(Form):
    """A set bit is a spin of -1. `negative` and `present` mark each axis's forward bonds."""

    beta: Any
    strength: Any
    field: Any
    negative: tuple[Words, ...] | None
    present: tuple[Words, ...] | None
    movable: Words | None
    layout: Layout = static()
    dtype: DTypeLike = static()

    def encode(self, position: jax.Array) -> Words:
        return self.layout.pack(position < 0)

    def decode(self, code: Words) -> jax.Array:
        return jnp.where(self.layout.unpack(code), -1, 1).astype(self.dtype)

    def energy_under(self, model: SpinModel, code: Words) -> jax.Array | None:
        packing = model.packing()
        return packing and packing.apply(model, self.dtype).energy(code)

    @property
    def support(self) -> tuple[Unchecked, Unchecked]:
        return Unchecked(), Unchecked()

    @property
    def sites(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def cost(self) -> int:
        return self.sites

    def __call__(self, position: Words) -> jax.Array:
        return -self.beta * self.energy(position)

    def energy(self, words: Words) -> jax.Array:
        # Every bond has one end of colour 0.
        sums = [
            _count(present) - 2 * _count(broken & present)
            for broken, present in self._bonds(words, 0)
        ]
        energy = -self.strength * functools.reduce(operator.add, sums).sum()
        return energy if self.field is None else energy - self.field * self.total_spin(words)

    def total_spin(self, code: Words) -> jax.Array:
        return self.sites - 2 * (_count(code[0]) + _count(code[1])).sum()

    def share_changed(self, before: Words, after: Words) -> jax.Array:
        return (_count(before[0] ^ after[0]) + _count(before[1] ^ after[1])).sum() / self.sites

    def _bonds(self, words: Words, colour: int) -> Iterator[tuple[jax.Array, Any]]:
        """For each direction from the sites of `colour`: the bonds unsatisfied, and those there."""

        def marks(forward: tuple[Words, ...], axis: int, step: int) -> jax.Array:
            if step == 1:
                return forward[axis][colour]
            return self.layout.neighbours(forward[axis][1 - colour], colour, axis, step)

        for axis in range(len(self.layout.shape)):
            for step in (1, -1):
                others = self.layout.neighbours(words[1 - colour], colour, axis, step)
                broken = words[colour] ^ others
                if self.negative is not None:
                    broken ^= marks(self.negative, axis, step)
                yield broken, marks(self.present, axis, step) if self.present else self.layout.used

    def _balances(self, words: Words, colour: int, inverted: Any) -> dict[int, jax.Array]:
        """For each number of satisfied bonds less unsatisfied ones, the sites that have it."""
        sites: dict[int, Any] = {0: ~np.uint32(0)}
        for broken, present in self._bonds(words, colour):
            outcomes = {1: ~(broken ^ inverted), -1: broken ^ inverted}
            if self.present:
                outcomes = {0: ~present} | {k: mask & present for k, mask in outcomes.items()}
            earlier, sites = sites, {}
            for balance, so_far in earlier.items():
                for change, mask in outcomes.items():
                    sites[balance + change] = sites.get(balance + change, 0) | (so_far & mask)
        return sites

    def _flips(self, key: jax.Array, words: Words, colour: int, rule: str) -> jax.Array:
        # Counting the other way round for a negative coupling makes flips dearer as counts rise.
        slope = 2 * self.beta * self.strength
        sites = self._balances(words, colour, -(slope < 0).astype(np.uint32))
        if self.field is not None:
            balances, down = np.array(list(sites), slope.dtype), words[colour]
            field_gain = 2 * self.beta * self.field
            rises = jnp.concatenate(
                [abs(slope) * balances + field_gain, abs(slope) * balances - field_gain]
            )
            kinds = [mask & side for side in (~down, down) for mask in sites.values()]
            return coins.toss(key, kinds, flip_chance(rule, rises), [])
        uphill = [balance for balance in sites if balance > 0]
        downhill = functools.reduce(operator.or_, [sites[-balance] for balance in uphill])
        chances = flip_chance(rule, abs(slope) * np.array(uphill, slope.dtype))
        if rule == "gibbs":  # A flip downhill is as likely as no flip uphill.
            kinds = [sites[balance] | sites[-balance] for balance in uphill]
            return coins.toss(key, kinds, chances, [(sites[0], 0.5)]) ^ downhill
        kinds = [sites[balance] for balance in uphill]
        return coins.toss(key, kinds, chances, [(sites[0] | downhill, METROPOLIS_TURNS)])

    def sweep(self, key: jax.Array, words: Words, rule: str, backwards: bool) -> Words:
        for colour in (1, 0) if backwards else (0, 1):
            flips = self._flips(random.fold(key, colour), words, colour, rule)
            new = words[colour] ^ (flips & (self.movable or [self.layout.used] * 2)[colour])
            # XLA drops this slice. It has the fused engine store the words, not make them again.
            new = jax.lax.dynamic_slice_in_dim(new, 0, len(new))
            words = (words[0], new) if colour else (new, words[1])
        return words


def _count(words: Any) -> jax.Array:
    return jax.lax.population_count(words).astype(np.int32)


@functools.partial(jax.jit, static_argnames=("packing", "dtype"))
def _pack_model(model: SpinModel, packing: Packing, dtype: DTypeLike) -> Packed:
    layout, coupling = packing.layout, model.coupling

    def marks(wanted: Callable[[jax.Array], jax.Array]) -> tuple[Words, ...]:
        forward = model.graph.grouped(coupling if packing.mixed_signs else jnp.ones(()))
        return tuple(layout.pack(jnp.broadcast_to(wanted(x), model.graph.sites)) for x in forward)

    return Packed(
        model.beta,
        abs(coupling).max() if packing.mixed_signs else coupling,
        model.field if packing.has_field else None,
        marks(lambda bond: bond < 0) if packing.mixed_signs else None,
        marks(lambda bond: bond != 0) if packing.missing_bonds else None,
        None if model.clamped is None else layout.pack(model.clamped == model.free),
        layout,
        dtype,
    )
