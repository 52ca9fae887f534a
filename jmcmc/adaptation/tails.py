"""Shorten heavy tails, entry by entry: x = centre + scale * sinh(rate * v) / rate.

A polynomial tail in x is an exponential one in v, on which HMC is geometrically ergodic (Johnson
and Geyer 2012; Livingstone and others 2019).
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.pytree import Array, Frozen

# From nearly linear, to what suits Cauchy's law.
_RATES = np.array([1 / 64, 0.25, 0.5, 0.75, 1.0])


class Tails(Frozen):
    centre: Array
    scale: Array
    rate: Array

    @classmethod
    def blank(cls, count: int, dtype: DTypeLike) -> Self:
        return cls(np.zeros(count, dtype), np.ones(count, dtype), np.full(count, _RATES[0], dtype))

    @classmethod
    def fit(cls, x: jax.Array, gradient: jax.Array, filled: jax.Array) -> Self:
        """From rows of draws: the rate at which the gradient is most nearly linear, as a normal's.

        The centre and scale come from the gradients, which have moments when the draws do not.
        """
        information = (gradient**2).mean(0, where=filled)
        centre = (x * gradient**2).mean(0, where=filled) / information
        scale, rates = jax.lax.rsqrt(information), _RATES.astype(x.dtype)

        def linearity(rate: jax.Array) -> jax.Array:
            v = jnp.arcsinh(rate * (x - centre) / scale)
            force = gradient * scale * jnp.cosh(v) + rate * jnp.tanh(v)
            v, force = (each - each.mean(0, where=filled) for each in (v, force))
            product, *squares = jnp.stack([v * force, v**2, force**2]).mean(1, where=filled)
            return -product * jax.lax.rsqrt(squares[0] * squares[1])

        return cls(centre, scale, jnp.asarray(rates)[jax.vmap(linearity)(rates).argmax(0)])

    @property
    def is_bent(self) -> Array:
        return self.rate > _RATES[0]

    def forward(self, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """x, and the log Jacobian."""
        sinh = jnp.sinh(self.rate * v)
        return self.centre + self.scale * sinh / self.rate, self._log_jacobian(sinh)

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """v, and the log Jacobian."""
        sinh = self.rate * (x - self.centre) / self.scale
        return jnp.arcsinh(sinh) / self.rate, -self._log_jacobian(sinh)

    def _log_jacobian(self, sinh: jax.Array) -> jax.Array:
        return (jnp.log(self.scale) + jnp.log1p(sinh**2) / 2).sum()
