"""Several samplers on one target: in turn, or at random (Tierney 1994)."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.pytree import PyTree, as_array, is_traced, static
from jmcmc.core.sampler import Sampler, check_sampler
from jmcmc.core.target import Target
from jmcmc.samplers import settings
from jmcmc.samplers.combinator import Combinator, Walk, in_order, repeat


class Cycle(Combinator):
    """Apply each sampler in turn, and all that `times` over, as one step.

    Args:
        samplers: each moves the whole position, and is tuned for itself.
        times: how often to go through them in a step.
    """

    times: int = static(1)

    def __init__(self, *samplers: Sampler, times: int = 1) -> None:
        vars(self).update(samplers=_checked(samplers), times=settings.whole(times, "times"))

    def schedule(self, key: jax.Array, turns: list[Callable[..., Walk]], walk: Walk) -> Walk:
        def once(key: jax.Array, _: Any, walk: Walk) -> Walk:
            return in_order(key, turns, walk, shuffle=False)

        return once(key, 0, walk) if self.times == 1 else repeat(key, self.times, once, walk, False)

    def effort(self, target: Target, position: PyTree) -> int:
        return self.times * super().effort(target, position)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        return max(math.ceil(super().warmup_steps(target, position, chains) / self.times), 300)

    def describe(self) -> str:
        names = ", ".join(part.describe() for part in self.samplers)
        return f"Cycle({names})" if self.times == 1 else f"{names}, {self.times} times a step"


class Mixture(Combinator):
    """Apply one sampler, chosen at random, as a step.

    Args:
        samplers: each moves the whole position, and is tuned for itself.
        weights: in proportion to which they are chosen. Left out, they are equally likely.
    """

    weights: Any

    def __init__(self, *samplers: Sampler, weights: Any = None) -> None:
        samplers = _checked(samplers)
        weights = as_array([1.0] * len(samplers) if weights is None else weights, "weights")
        if weights.shape != (len(samplers),):
            raise ValueError(f"Mixture needs {len(samplers)} weights, but got {weights}.")
        if not is_traced(weights):
            known = np.asarray(weights)
            if not (np.isfinite(known).all() and known.min() >= 0 and known.max() > 0):
                raise ValueError(f"weights must be finite, 0 or more, and not all 0: {weights}.")
        vars(self).update(samplers=samplers, weights=weights)

    def schedule(self, key: jax.Array, turns: list[Callable[..., Walk]], walk: Walk) -> Walk:
        choice = random.categorical(key, jnp.log(self.weights))
        return jax.lax.switch(choice, turns, random.fold(key, 0), walk)

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        return len(self.samplers) * super().warmup_steps(target, position, chains)


def _checked(samplers: tuple[Any, ...]) -> tuple[Sampler, ...]:
    if not samplers:
        raise ValueError("Expected at least one sampler, but got none.")
    if len(samplers) == 1 and isinstance(samplers[0], list | tuple):
        samplers = tuple(samplers[0])
    for sampler in samplers:
        check_sampler(sampler)
    return samplers
