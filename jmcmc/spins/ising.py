"""The Ising model (Lenz 1920, Ising 1925)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random
from jmcmc.spins import forms, packed
from jmcmc.spins.chromatic import Chromatic
from jmcmc.spins.graphs import Graph
from jmcmc.spins.model import SpinModel, Total, flip_chance


class Ising(SpinModel):
    """Spins of -1 and 1, with energy -sum(coupling * s_i * s_j) - sum(field * s_i).

    It is a log-density, -beta * energy, and a pytree.

    Args:
        graph: from `lattice` or `graph`, or anything that `graph` takes.
        beta: the inverse temperature.
        coupling: one number, or one for each of `graph.edges`.
        field: one number, or one for each site.
        clamped: sites that never change: a dict from site to spin, or an array that is 0 elsewhere.

    >>> triangle = Ising([(0, 1), (1, 2), (2, 0)], beta=0.4)
    >>> float(triangle.energy([1, 1, -1]))
    1.0
    """

    free: ClassVar[int] = 0

    def __init__(
        self,
        graph: Graph,
        beta: ArrayLike,
        coupling: ArrayLike = 1.0,
        field: ArrayLike = 0.0,
        *,
        clamped: Any = None,
    ) -> None:
        self._set_up(graph, beta, coupling, field, clamped)

    @property
    def values(self) -> np.ndarray:
        return np.array([-1, 1], np.int32)

    def sampler(self) -> Chromatic:
        return Chromatic.suited_to(self)

    def packing(self) -> packed.Packing | None:
        return packed.Packing.of(self)

    def alignment(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return (first * second).astype(np.int32)

    def flat_field(self) -> jax.Array:
        return self.field.ravel() if self.field.ndim else self.field

    def field_gain(self, field: jax.Array, spins: jax.Array) -> jax.Array:
        return field * spins

    def order(self, spins: jax.Array) -> jax.Array:
        form, code = forms.behind(spins)
        total = form.total_spin(code) if form else spins.astype(np.int32).sum()
        return total.astype(self.beta.dtype) / self.graph.sites

    def reflect(self, key: jax.Array, spins: jax.Array) -> jax.Array:
        return -spins

    def redraw(
        self, key: jax.Array, rule: str, spins: jax.Array, total: Total, field: jax.Array
    ) -> jax.Array:
        rise = 2 * self.beta * spins * (total(lambda neighbour: neighbour) + field)
        flips = random.uniform(key, spins.shape, rise.dtype) < flip_chance(rule, rise)
        return jnp.where(flips, -spins, spins)
