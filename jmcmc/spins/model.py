"""What the Ising and Potts models share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random
from jmcmc.core.model import Model
from jmcmc.core.support import Discrete
from jmcmc.core.target import as_float
from jmcmc.pytree import Array, PyTree, as_array, is_traced
from jmcmc.spins import forms, networks
from jmcmc.spins.graphs import Graph, on_device

# Under the Metropolis rule a site takes its turn this often. If it always did, a sweep at
# beta = 0 would flip every spin for ever, and some patterns would be traps at any beta.
METROPOLIS_TURNS = 7 / 8
# `total(f)` is each site's sum over its neighbours of coupling * f(neighbour's spin).
Total = Callable[[Callable[[jax.Array], jax.Array]], jax.Array]


class Spins(Discrete):
    """One of `values` at each site, and the value in `clamped` where that is not `free`."""

    clamped: Any
    free: Any

    def __repr__(self) -> str:
        clamps = "" if self.clamped is None else ", with the clamped sites at their values"
        return f"spins from {np.asarray(self.values).tolist()}{clamps}"

    def _matches(self, x: jax.Array) -> jax.Array:
        return x[..., None] == self.values  # With no cast, which would let 255 pass for -1.

    def contains(self, x: jax.Array) -> jax.Array:
        return super().contains(x) & self.holds_clamps(x)

    def holds_clamps(self, x: jax.Array) -> Any:
        return self.clamped is None or ((self.clamped == self.free) | (self.clamped == x)).all()

    def entry(self, shape: tuple[int, ...], index: jax.Array) -> Self:
        return self.replace(clamped=None)  # The density is zero at any other value.


class SpinModel(Model):
    """The density exp(-beta * energy), for an energy that is a sum over edges and sites."""

    graph: Graph
    beta: Any
    coupling: Any
    field: Any
    clamped: Any
    # What marks a site that is not clamped.
    free: ClassVar[int]

    @property
    def values(self) -> np.ndarray:
        """What a spin can be."""
        raise NotImplementedError

    def alignment(self, first: jax.Array, second: jax.Array) -> jax.Array:
        """Minus an edge's energy at unit coupling, as integers."""
        raise NotImplementedError

    def field_gain(self, field: jax.Array, spins: jax.Array) -> jax.Array:
        """Minus the energy of each of some flat spins, in their part of `flat_field`."""
        raise NotImplementedError

    def order(self, spins: jax.Array) -> jax.Array:
        """The magnetisation of one configuration."""
        raise NotImplementedError

    def reflect(self, key: jax.Array, spins: jax.Array) -> jax.Array:
        """A random symmetry of `alignment` that is its own inverse."""
        raise NotImplementedError

    def redraw(
        self, key: jax.Array, rule: str, spins: jax.Array, total: Total, field: jax.Array
    ) -> jax.Array:
        """New values for sites that share no edge."""
        raise NotImplementedError

    def flat_field(self) -> jax.Array:
        """The field, whose last axis runs over the sites unless it is uniform."""
        raise NotImplementedError

    def per_site(self) -> tuple[jax.Array, Any]:
        """The field and the clamps, for flat spins.

        :meta private:
        """
        return self.flat_field(), None if self.clamped is None else self.clamped.ravel()

    def packing(self) -> Any:
        """How its spins can be packed into bits, or `None` if they cannot.

        :meta private:
        """
        return None

    def energy(self, spins: Array) -> jax.Array:
        """The total energy. Leading axes of `spins` are a batch."""
        return self._measure(type(self).total_energy, spins)

    def magnetisation(self, spins: Array) -> jax.Array:
        """The order parameter, at most 1 in size. Leading axes of `spins` are a batch."""
        return self._measure(type(self).order, spins)

    def random(self, key: ArrayLike) -> jax.Array:
        """Independent uniform spins, with the clamped sites at their values."""
        ranks = random.below(random.as_key(key), len(self.values), self.graph.shape)
        spins = int(self.values[0]) + int(self.values[1] - self.values[0]) * ranks
        return self.unless_clamped(self.clamped, spins, self.clamped)

    def __call__(self, spins: Array) -> jax.Array:
        return self._measure(type(self).log_weight, spins)

    def log_weight(self, spins: jax.Array) -> jax.Array:
        weight = -self.beta * self.total_energy(spins)
        return jnp.where(self.support.holds_clamps(spins), weight, -np.inf)

    def total_energy(self, spins: jax.Array) -> jax.Array:
        form, code = forms.behind(spins)
        if form and (known := form.energy_under(self, code)) is not None:
            return known
        return self.flat_energy(spins.ravel())

    def flat_energy(self, spins: jax.Array) -> jax.Array:
        energy = -self.field_gain(self.flat_field(), spins).sum()
        groups = zip(self.graph.ends(spins), self.graph.grouped(self.coupling), strict=True)
        for ends, coupling in groups:
            aligned = self.alignment(*ends)  # Counted exactly, if the coupling is uniform.
            energy -= (coupling * aligned).sum() if coupling.ndim else coupling * aligned.sum()
        return energy

    def _measure(self, function: Callable[[Any, jax.Array], jax.Array], spins: Array) -> jax.Array:
        spins = as_array(spins, "spins")
        batch = spins.shape[: max(spins.ndim - len(self.graph.shape), 0)]
        self.check(jax.ShapeDtypeStruct(spins.shape[len(batch) :], spins.dtype))
        if not is_traced(spins) and not (known := np.isin(spins, self.values)).all():
            found = np.asarray(spins)[~known][0]
            raise ValueError(f"Spins must be from {self.values.tolist()}, but one is {found}.")
        for _ in batch:
            function = jax.vmap(function, (None, 0))
        return function(self, jnp.asarray(spins))

    def update(
        self, key: jax.Array, rule: str, spins: jax.Array, total: Total, field: Any, clamped: Any
    ) -> jax.Array:
        """`redraw`, at the free sites.

        :meta private:
        """
        new = self.redraw(key, rule, spins, total, field).astype(spins.dtype)
        return self.unless_clamped(clamped, new, spins)

    def unless_clamped(self, clamped: Any, values: jax.Array, otherwise: Any) -> jax.Array:
        return values if clamped is None else jnp.where(clamped == self.free, values, otherwise)

    @property
    def support(self) -> Spins:
        return Spins(self.values, self.clamped, np.int32(self.free))

    @property
    def cost(self) -> int:
        return 2 * self.graph.sites + 4 * self.graph.edge_count

    def check(self, position: PyTree) -> None:
        shape = getattr(position, "shape", None)
        if shape != self.graph.shape:
            came = f"shape {shape}" if shape is not None else f"a {type(position).__name__}"
            raise ValueError(
                f"Spins on {self.graph} are an array of shape {self.graph.shape}, but got {came}. "
                "model.random(key) makes one."
            )

    def _set_up(
        self,
        graph: Graph,
        beta: ArrayLike,
        coupling: ArrayLike,
        field: ArrayLike,
        clamped: Any,
        *states: int,
    ) -> None:
        """Check and keep the constructor's arguments. `states` ends the shape of the field."""
        graph = graph if isinstance(graph, Graph) else networks.graph(graph)
        beta, field = _finite(beta, "beta"), _finite(field, "field")
        if beta.ndim:
            raise ValueError(
                f"beta must be one number, but got shape {beta.shape}. For many temperatures, "
                "build the model inside jax.vmap."
            )
        shapes = dict.fromkeys([(), states, (*graph.shape, *states)])
        if field.shape not in shapes:
            raise ValueError(
                f"field must have one of the shapes {list(shapes)}, but got {field.shape}."
            )
        vars(self).update(graph=graph)
        coupling = graph.couplings(_finite(coupling, "coupling"))
        arrays = {"beta": beta, "coupling": coupling, "field": field}
        vars(self).update(on_device(arrays), clamped=on_device(self._clamps(clamped)))

    def _clamps(self, clamped: Any) -> Any:
        if clamped is None:
            return None
        shape, allowed = self.graph.shape, self.values.tolist()
        usage = (
            f"clamped must hold a value from {allowed} at clamped sites and {self.free} at others"
        )
        if isinstance(clamped, dict):
            table = np.full(shape, self.free)
            for site, value in clamped.items():
                place = np.ravel(site)
                fits = place.dtype.kind in "iu" and len(place) == len(shape)
                if not fits or (place < 0).any() or (place >= shape).any():
                    raise ValueError(f"clamped names {site!r}, which is no site of {self.graph}.")
                if value not in allowed:
                    raise ValueError(f"Spins are from {allowed}, but clamped holds {value!r}.")
                table[tuple(place)] = value
            clamped = table
        clamped = as_array(clamped, "clamped")
        if clamped.shape != shape or clamped.dtype == bool:
            raise ValueError(f"{usage}, shape {shape}, but got {clamped.dtype}{clamped.shape}.")
        if is_traced(clamped):
            return clamped.astype(np.int32)
        if not (known := np.isin(clamped, [self.free, *allowed])).all():
            raise ValueError(f"{usage}, but holds {np.asarray(clamped)[~known][0]}.")
        return np.asarray(clamped, np.int32)


def flip_chance(rule: str, rise: jax.Array) -> jax.Array:
    """The probability of taking the one other value on offer, if beta * energy would rise so."""
    if rule == "gibbs":
        return 1 / (1 + jnp.exp(rise))
    return METROPOLIS_TURNS * jnp.exp(-jnp.maximum(rise, 0))


def _finite(value: Any, what: str) -> Any:
    array = as_array(value, what)
    if not is_traced(array):
        array = np.asarray(array)
        if not np.isfinite(array).all():
            raise ValueError(f"{what} must be finite, but holds NaN or infinity.")
    return as_float(array)
