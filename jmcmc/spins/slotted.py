"""A model on any graph, with its spins sorted so that each update writes one run of them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.pytree import PyTree, static
from jmcmc.spins.forms import Form, Unchecked
from jmcmc.spins.graphs import look_up
from jmcmc.spins.model import SpinModel


class Code(NamedTuple):
    """The spin in each slot, and the energy. A sweep finds that anew from the spins it looks up."""

    spins: Any
    energy: Any


class Rows(NamedTuple):
    """All that the updates of some `Batches` read. The first axis of each array is the row."""

    first_slot: jax.Array
    occupied: jax.Array
    neighbours: jax.Array
    couplings: jax.Array
    per_site: PyTree


class Slotted(Form):
    model: Any
    groups: tuple[Rows, ...]
    dtype: Any = static()

    @classmethod
    def of(cls, model: Any, dtype: Any) -> Self:
        return cls(model, _arranged(model), dtype)

    def encode(self, position: jax.Array) -> Code:
        order = jnp.concatenate([batches.sites.ravel() for batches in self.model.graph.batches])
        position = position.astype(np.int32)
        return Code(look_up(position, order), self.model.flat_energy(position))

    def decode(self, code: Code) -> jax.Array:
        return look_up(code.spins, self.model.graph.slots).astype(self.dtype)

    @property
    def support(self) -> Code:
        return Code(Unchecked(), Unchecked())

    @property
    def cost(self) -> int:
        return self.model.cost

    def __call__(self, position: Code) -> jax.Array:
        return -self.model.beta * position.energy

    def energy_under(self, model: SpinModel, code: Code) -> jax.Array | None:
        return code.energy if model is self.model else None

    def sweep(self, key: jax.Array, code: Code, rule: str, backwards: bool) -> Code:
        model = self.model

        def turn(code: Code, row: Rows) -> tuple[Code, None]:
            near = look_up(code.spins, row.neighbours)

            def total(function: Callable[[jax.Array], jax.Array]) -> jax.Array:
                return (row.couplings * function(near)).sum(-2)

            old = jax.lax.dynamic_slice_in_dim(code.spins, row.first_slot, len(row.occupied))
            new = model.update(random.fold(key, row.first_slot), rule, old, total, *row.per_site)
            # Each edge is counted at the end that is updated last.
            settled = (row.neighbours < row.first_slot) != backwards
            bonds = jnp.where(settled, row.couplings * model.alignment(near, new), 0).sum(-2)
            sites = jnp.where(row.occupied, model.field_gain(row.per_site[0], new), 0)
            spins = jax.lax.dynamic_update_slice_in_dim(code.spins, new, row.first_slot, 0)
            return Code(spins, code.energy - (bonds + sites).sum()), None

        code = code._replace(energy=jnp.zeros_like(code.energy))
        for rows in self.groups[::-1] if backwards else self.groups:
            code, _ = jax.lax.scan(turn, code, rows, reverse=backwards)
        return code


@jax.jit
def _arranged(model: Any) -> tuple[Rows, ...]:
    graph, groups, first = model.graph, [], 0
    couplings = jnp.pad(jnp.broadcast_to(model.coupling, (graph.edge_count,)), (0, 1))

    def by_row(values: jax.Array, sites: jax.Array) -> jax.Array:
        if values.shape[-1:] != graph.shape:
            return jnp.broadcast_to(values, (len(sites), *values.shape))
        return jnp.moveaxis(look_up(values, sites), -2, 0)

    for sites, neighbours, edges in graph.batches:
        slots = first + jnp.arange(sites.size, dtype=np.int32).reshape(sites.shape)
        occupied = look_up(graph.slots, sites) == slots
        per_site = jax.tree.map(functools.partial(by_row, sites=sites), model.per_site())
        groups.append(Rows(slots[:, 0], occupied, neighbours, couplings[edges], per_site))
        first += sites.size
    return tuple(groups)
