"""Shorten heavy tails, entry by entry: x = centre + scale * sinh(rate * v) / rate.

A polynomial tail in x is an exponential one in v, on which HMC is geometrically ergodic (Johnson
and Geyer 2012; Livingstone and others 2019).
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.pytree import Array, Frozen, select

# From all but linear, to what suits Cauchy's law.
_RATES = np.array([2.0**-60, 0.25, 0.5, 0.75, 1.0])
# An entry whose gradient follows it less closely than this is correlated with others. Bending it
# would bend a ridge that the metric needs straight.
_LEAST_LINEARITY = 0.35
# Less of a gain than this may be chance.
_LEAST_GAIN = 0.02


class Tails(Frozen):
    """At the lowest rate, the map is linear to within rounding."""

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
        scale, rates = jax.lax.rsqrt(information), jnp.asarray(_RATES, x.dtype)

        def linearity(rate: jax.Array) -> jax.Array:
            v = jnp.arcsinh(rate * (x - centre) / scale)
            force = gradient * scale * jnp.cosh(v) + rate * jnp.tanh(v)
            v, force = (each - each.mean(0, where=filled) for each in (v, force))
            product, *squares = jnp.stack([v * force, v**2, force**2]).mean(1, where=filled)
            return -product * jax.lax.rsqrt(squares[0] * squares[1])

        scores = jax.vmap(linearity)(rates)
        fitted = cls(centre, scale, rates[scores.argmax(0)])
        helps = scores.max(0) > jnp.maximum(scores[0] + _LEAST_GAIN, _LEAST_LINEARITY)
        return select(helps, fitted, cls.blank(x.shape[1], x.dtype))

    @property
    def is_bent(self) -> Array:
        return self.rate > _RATES[0]

    def forward(self, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """x, and the log Jacobian."""
        sinh = jnp.sinh(self.rate * v)
        return sinh / self.rate * self.scale + self.centre, self._log_jacobian(sinh)

    def inverse(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """v, and the log Jacobian."""
        sinh = self.rate * (x - self.centre) / self.scale
        return jnp.arcsinh(sinh) / self.rate, -self._log_jacobian(sinh)

    def _log_jacobian(self, sinh: jax.Array) -> jax.Array:
        return (jnp.log(self.scale) + jnp.log1p(sinh**2) / 2).sum()
