"""An interval whose ends may be one point, such as an angle's, cut open somewhere else."""

from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.core.support import Bounded, Support


class Circle(Support):
    """The numbers of `interval`, with its coordinates turned on by `turn`.

    Coordinates pass through the interval's ends, and run out `turn` further round. For any `turn`
    they are one to one and keep volume, so it bears on how chains mix and not on what they sample.
    """

    interval: Bounded
    turn: Any

    def contains(self, x: jax.Array) -> jax.Array:
        return self.interval.contains(x)

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, log_jacobian = self.interval.constrain(z)
        return self._turned(x, 1), log_jacobian

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return self.interval.unconstrain(self._turned(x, -1))

    def at_edge(self, x: jax.Array) -> jax.Array:
        middle = (self.interval.low + self.interval.high) / 2
        return self.interval.at_edge(jnp.where(self.turn == 0, x, middle).astype(x.dtype))

    def _turned(self, x: jax.Array, sign: int) -> jax.Array:
        turned = wrapped(x + sign * jnp.asarray(self.turn, x.dtype), self.interval)
        return jnp.where(self.turn == 0, x, turned)

    def __repr__(self) -> str:
        return repr(self.interval)


def wrapped(x: jax.Array, interval: Bounded) -> jax.Array:
    """`x`, moved by whole turns to lie strictly inside the interval."""
    low, high = (jnp.asarray(end, x.dtype) for end in (interval.low, interval.high))
    return inside(x - (high - low) * jnp.floor((x - low) / (high - low)), interval)


def inside(x: jax.Array, interval: Bounded) -> jax.Array:
    """`x`, kept a rounding error from the ends."""
    low, high = (jnp.asarray(end, x.dtype) for end in (interval.low, interval.high))
    margin = jnp.finfo(x.dtype).eps * jnp.maximum(abs(low), abs(high))
    return jnp.clip(x, low + margin, high - margin)
