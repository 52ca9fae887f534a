"""Learn a step size by stochastic approximation (Robbins and Monro 1951).

Each chain tunes its own factor of the shared step size, and windows pool those.
"""

import math
from types import EllipsisType
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmcmc.adaptation import schedule
from jmcmc.core import settings
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target, float_dtype
from jmcmc.pytree import PyTree, namespace, static

# The search triples the step, so it crosses twelve orders of magnitude in 25 steps.
_SEARCH_STRIDE = math.log(3)
# The gain is `_GAIN / sqrt(age + _DELAY)`. It falls slowly because iterates are averaged (Polyak
# and Juditsky 1992). The first move is then at most half a stride of the search.
_GAIN, _DELAY = 1.2, 4
# A new window lowers the age to this, since a new metric may have moved the best step.
_OLDEST = 20
# Squares of larger factors would overflow float32.
_LARGEST_LOG_FACTOR = 40


class RobbinsMonro(NamedTuple):
    """One chain's log factor. It strides until acceptance crosses its target, then closes in.

    Attributes:
        direction: the sign of the last move, or 0 before the first.
        age: the steps since the target was crossed.
        total: the sum of the log factor over this window's `steps`.
    """

    log_factor: jax.Array
    direction: jax.Array
    age: jax.Array
    total: jax.Array
    steps: jax.Array

    @classmethod
    def fresh(cls, dtype: DTypeLike) -> Self:
        zero = jnp.zeros((), dtype)
        return cls(zero, zero, zero, zero, zero)

    @property
    def factor(self) -> jax.Array:
        return jnp.exp(self.log_factor)

    def update(self, acceptance: jax.Array, target_accept: ArrayLike) -> Self:
        error = (acceptance - target_accept).astype(self.age.dtype)
        direction = jnp.where(error > 0, 1, -1).astype(error.dtype)
        searching = (self.age == 0) & (direction * self.direction >= 0)
        age = jnp.where(searching, 0, self.age + 1)
        halfway_back = -self.direction * _SEARCH_STRIDE / 2
        closing = jnp.where(age == 1, halfway_back, error * _GAIN * jax.lax.rsqrt(age + _DELAY))
        log_factor = self.log_factor + jnp.where(searching, direction * _SEARCH_STRIDE, closing)
        log_factor = jnp.clip(log_factor, -_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR)
        return type(self)(log_factor, direction, age, self.total + log_factor, self.steps + 1)

    def pool(
        self, window: Window, chains: jax.Array | EllipsisType = ...
    ) -> tuple[jax.Array, Self]:
        """From those of all chains: the factor of the shared step, and states for what follows.

        Early on, only the chains that `chains` indexes have a say.
        """
        early = window.end < schedule.UNSETTLED_UNTIL
        average = self.total.sum() / jnp.maximum(self.steps.sum(), 1)
        shift = jnp.where(early, self.log_factor[chains].mean(), average)
        zero = jnp.zeros_like(self.age)
        age = jnp.where(early, 0, jnp.clip(self.age, 1, _OLDEST))
        own = jnp.where(early, self.log_factor - shift, 0)
        return jnp.exp(shift), type(self)(own, zero, age, zero, zero)


class StepSize(Adapter):
    """Tune a positive number, whose larger values are accepted less often.

    Args:
        setting: the name of the sampler's field.
        target_accept: the mean of `info.acceptance` to aim for.
        initial: the first guess, which may be wrong by many orders of magnitude.
        maximum: a limit, for a move that is accepted often however long it is.
    """

    target_accept: jax.Array
    initial: jax.Array
    maximum: jax.Array | None
    value: jax.Array
    setting: str = static()

    def __init__(
        self,
        setting: str,
        target_accept: ArrayLike,
        *,
        initial: ArrayLike = 1.0,
        maximum: ArrayLike | None = None,
    ) -> None:
        vars(self).update(
            setting=setting,
            target_accept=settings.rate(target_accept, "target_accept"),
            initial=settings.positive_scalar(initial, "initial"),
            maximum=settings.positive_scalar(maximum, "maximum"),
            value=None,
        )

    def settings(self) -> Settings:
        return {self.setting: self.value}

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        limit = np.inf if self.maximum is None else self.maximum
        first = namespace(self).minimum(self.initial, limit)
        return self.replace(value=first.astype(float_dtype(position)))

    def init(self, sampler: Sampler, target: Target, state: State) -> RobbinsMonro:
        return RobbinsMonro.fresh(self.value.dtype)

    def override(self, adaptation: RobbinsMonro) -> Settings:
        return self._times(adaptation.factor).settings()

    def update(self, target: Target, state: State, adaptation: RobbinsMonro) -> RobbinsMonro:
        adaptation = adaptation.update(state.info.acceptance, self.target_accept)
        if self.maximum is None:
            return adaptation
        room = (jnp.log(self.maximum) - jnp.log(self.value)).astype(self.value.dtype)
        return adaptation._replace(log_factor=jnp.minimum(adaptation.log_factor, room))

    def end_window(
        self, sampler: Sampler, adaptation: RobbinsMonro, history: PyTree, window: Window
    ) -> tuple[Self, RobbinsMonro]:
        factor, adaptation = adaptation.pool(window)
        return self._times(factor), adaptation

    def _times(self, factor: jax.Array) -> Self:
        value = self.value * factor
        if self.maximum is not None:
            value = jnp.minimum(value, self.maximum).astype(value.dtype)
        return self.replace(value=value)
