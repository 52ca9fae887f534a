"""Several samplers on one target: in turn, or at random (Tierney 1994)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random, settings
from jmcmc.core.sampler import Cost, Sampler, Traits, check_sampler
from jmcmc.core.target import Target
from jmcmc.core.wrapper import Stepped
from jmcmc.pytree import PyTree, as_array, is_traced, static
from jmcmc.samplers.combinator import Combinator, Turn, in_order, repeat


class Cycle(Combinator):
    """Apply each sampler in turn, and all that `times` over, as one step.

    Args:
        samplers: each moves the whole position, and is tuned for itself.
        times: how often to go through them in a step.
    """

    times: int = static(1)

    def __init__(self, *samplers: Sampler, times: int = 1) -> None:
        vars(self).update(
            samplers=_checked(samplers), rows=None, times=settings.whole(times, "times")
        )

    def order(self, key: jax.Array, turns: list[Turn], stepped: Stepped) -> Stepped:
        def once(key: jax.Array, _: ArrayLike, stepped: Stepped) -> Stepped:
            return in_order(key, turns, stepped, shuffle=False)

        return (
            once(key, 0, stepped)
            if self.times == 1
            else repeat(key, self.times, once, stepped, False)
        )

    def traits(self) -> Traits:
        names = ", ".join(child.traits().label for child in self.samplers)
        label = f"Cycle({names})" if self.times == 1 else f"{names}, {self.times} times a step"
        return super().traits()._replace(label=label)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        once = super().cost(target, position, chains)
        warmup = max(math.ceil(once.warmup / self.times), 300)
        return once._replace(evaluations=self.times * once.evaluations, warmup=warmup)


class Mixture(Combinator):
    """Apply one sampler, chosen at random, as a step.

    Args:
        samplers: each moves the whole position, and is tuned for itself.
        weights: in proportion to which they are chosen. Left out, they are equally likely.
    """

    weights: jax.Array

    def __init__(self, *samplers: Sampler, weights: ArrayLike | None = None) -> None:
        samplers = _checked(samplers)
        weights = as_array([1.0] * len(samplers) if weights is None else weights, "weights")
        if weights.shape != (len(samplers),):
            raise ValueError(f"Mixture needs {len(samplers)} weights, but got {weights}.")
        if not is_traced(weights):
            known = np.asarray(weights)
            if not (np.isfinite(known).all() and known.min() >= 0 and known.max() > 0):
                raise ValueError(f"weights must be finite, 0 or more, and not all 0: {weights}.")
        vars(self).update(samplers=samplers, rows=None, weights=weights)

    def order(self, key: jax.Array, turns: list[Turn], stepped: Stepped) -> Stepped:
        choice = random.categorical(key, jnp.log(self.weights))
        return jax.lax.switch(choice, turns, random.fold(key, 0), stepped)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        each = super().cost(target, position, chains)
        return each._replace(warmup=len(self.samplers) * each.warmup)


def _checked(samplers: tuple[Sampler, ...]) -> tuple[Sampler, ...]:
    if not samplers:
        raise ValueError("Expected at least one sampler, but got none.")
    if len(samplers) == 1 and isinstance(samplers[0], list | tuple):
        samplers = tuple(samplers[0])
    for sampler in samplers:
        check_sampler(sampler)
    return samplers
