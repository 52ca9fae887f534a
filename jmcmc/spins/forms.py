"""The forms that a model takes for sweeping, and the one for any model on a lattice."""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core.model import Model
from jmcmc.core.support import Countable
from jmcmc.pytree import PyTree, static
from jmcmc.spins.lattices import shift


class Unchecked(Countable):
    """The support of a code. Its positions were checked before they were encoded."""

    def contains(self, x: jax.Array) -> jax.Array:
        return jnp.ones((), bool)


class Form(Model):
    """A spin model, over a code that is quick to sweep. It decodes to spins of a `dtype`."""

    def encode(self, position: jax.Array) -> PyTree:
        raise NotImplementedError

    def decode(self, code: PyTree) -> jax.Array:
        raise NotImplementedError

    def sweep(self, key: jax.Array, code: PyTree, rule: str, backwards: bool) -> PyTree:
        """Update every free site once, a colour at a time."""
        raise NotImplementedError

    def share_changed(self, before: PyTree, after: PyTree) -> jax.Array:
        """The fraction of the sites that differ."""
        return (self.decode(before) != self.decode(after)).mean()

    def energy_under(self, model: Any, code: PyTree) -> jax.Array | None:
        """`model`'s energy of these spins, if that can be had without decoding them."""
        return None

    def total_spin(self, code: PyTree) -> jax.Array:
        return self.decode(code).astype(np.int32).sum()

    def observe(self, keep: Callable[[PyTree], PyTree], code: PyTree) -> PyTree:
        """`keep` of the spins that `code` stands for."""
        spins = self.decode(code)
        token = _OBSERVED.set((spins, self, code))
        try:
            return keep(spins)
        finally:
            _OBSERVED.reset(token)


# While `keep` is traced: the spins that it was given, and the form and code that they came from.
_OBSERVED: contextvars.ContextVar[tuple[Any, Any, Any]] = contextvars.ContextVar("observed")


def behind(spins: jax.Array) -> tuple[Form | None, PyTree]:
    """Where `spins` came from. Reading only the code leaves the decoding for compilers to drop."""
    decoded, form, code = _OBSERVED.get((None, None, None))
    return (form, code) if spins is decoded else (None, None)


class Flattened(Form):
    """The spins of a lattice as one vector. Every site is redrawn, and one colour is kept."""

    model: Any
    dtype: DTypeLike = static()

    @classmethod
    def of(cls, model: Any, dtype: Any) -> Self:
        return cls(model, dtype)

    def encode(self, position: jax.Array) -> jax.Array:
        return position.ravel().astype(np.int32)

    def decode(self, code: jax.Array) -> jax.Array:
        return code.reshape(self.model.graph.shape).astype(self.dtype)

    @property
    def support(self) -> Unchecked:
        return Unchecked()

    @property
    def cost(self) -> int:
        return self.model.cost

    def __call__(self, position: jax.Array) -> jax.Array:
        return -self.model.beta * self.model.flat_energy(position)

    def energy_under(self, model: Any, code: jax.Array) -> jax.Array:
        return model.flat_energy(code)

    def sweep(self, key: jax.Array, code: jax.Array, rule: str, backwards: bool) -> jax.Array:
        model, graph = self.model, self.model.graph
        bonds = [
            (shift(weight, graph.shape, axis, -1) if step < 0 < weight.ndim else weight, axis, step)
            for axis, weight in enumerate(graph.grouped(model.coupling))
            for step in (1, -1)
        ]

        def turn(number: Any, spins: jax.Array) -> jax.Array:
            def total(function: Callable[[jax.Array], jax.Array]) -> jax.Array:
                terms = [w * function(shift(spins, graph.shape, a, step)) for w, a, step in bonds]
                return functools.reduce(operator.add, terms)

            # All colours share the key, as each site keeps its random number in just one of them.
            new = model.update(key, rule, spins, total, *model.per_site())
            colour = graph.colour_count - 1 - number if backwards else number
            return jnp.where(graph.colours() == colour, new, spins)

        return jax.lax.fori_loop(0, graph.colour_count, turn, code)
