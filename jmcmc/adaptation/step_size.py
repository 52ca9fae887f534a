"""Each chain tunes its own multiple of the pooled step size, by Robbins and Monro's rule."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jmcmc.core.pytree import Frozen
from jmcmc.core.sampler import Window

_SEARCH_STRIDE = math.log(3)
# Until here chains may be in different regions, and the metric may change out of recognition.
UNSETTLED = 0.4


class StepTuner(Frozen):
    """One chain's log multiple. It strides until acceptance crosses the goal, then closes in."""

    log_multiple: jax.Array
    # The sign of the last stride: 0 before the first.
    heading: jax.Array
    # Steps since the goal was crossed.
    age: jax.Array
    total: jax.Array
    turns: jax.Array

    @classmethod
    def fresh(cls, dtype: Any) -> Self:
        zero = jnp.zeros((), dtype)
        return cls(zero, zero, zero, zero, zero)

    @property
    def multiple(self) -> jax.Array:
        return jnp.exp(self.log_multiple)

    def update(self, acceptance: jax.Array, goal: Any) -> Self:
        error = (acceptance - goal).astype(self.age.dtype)
        heading = jnp.where(error > 0, 1, -1).astype(error.dtype)
        searching = (self.age == 0) & (heading * self.heading >= 0)
        age = jnp.where(searching, 0, self.age + 1)
        first_crossing = -self.heading * _SEARCH_STRIDE / 2
        closing = jnp.where(age == 1, first_crossing, error * 1.2 * jax.lax.rsqrt(age + 4))
        log_multiple = self.log_multiple + jnp.where(searching, heading * _SEARCH_STRIDE, closing)
        log_multiple = jnp.clip(log_multiple, -40, 40)
        return type(self)(log_multiple, heading, age, self.total + log_multiple, self.turns + 1)

    def pool(self, window: Window, heeded: Any = ...) -> tuple[jax.Array, Self]:
        """From all chains' tuners: the multiple of the pooled step, and tuners for what follows.

        Early on, only the chains that `heeded` indexes have a say.
        """
        early = window.end < UNSETTLED
        average = self.total.sum() / jnp.maximum(self.turns.sum(), 1)
        shift = jnp.where(early, self.log_multiple[heeded].mean(), average)
        zero = jnp.zeros_like(self.age)
        age = jnp.where(early, 0, jnp.clip(self.age, 1, 20))
        own = jnp.where(early, self.log_multiple - shift, 0)
        return jnp.exp(shift), type(self)(own, zero, age, zero, zero)
