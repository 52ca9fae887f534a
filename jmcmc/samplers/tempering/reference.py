"""A distribution that can be drawn from exactly, which tempering leads to."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import callbacks, random
from jmcmc.core.state import Fault
from jmcmc.core.target import Target, scalar
from jmcmc.pytree import PyTree, take
from jmcmc.samplers.tempering.replicas import Replicas

_DRAW, _LOGDENSITY = "The reference's draw", "The reference's logdensity"


class Reference(NamedTuple):
    """`draw(key)` and `logdensity(position)`, in the user's units."""

    draw: Callable[[jax.Array], PyTree]
    logdensity: Callable[[PyTree], jax.Array]

    @classmethod
    def of(cls, pair: object) -> Self:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(
                f"reference must be a pair (draw, logdensity), such as a prior, but got {pair!r}."
            )
        callbacks.require_callable(pair[0], _DRAW)
        callbacks.require_callable(pair[1], _LOGDENSITY)
        return cls(*pair)

    def bind(self, position: PyTree) -> Self:
        def draw(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
            return lambda key: callbacks.conform(function(key), position, _DRAW)

        def logdensity(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
            return lambda x: scalar(function(x), _LOGDENSITY, x)

        return type(self)(
            callbacks.stage_once(self.draw, draw, random.example()),
            callbacks.stage_once(self.logdensity, logdensity, position),
        )

    def renew(
        self, key: jax.Array, target: Target, replicas: Replicas
    ) -> tuple[Replicas, jax.Array]:
        """Redraw the hottest rung, with any faults. A draw that `target` rules out never swaps."""
        position, logdensity = target.evaluate(self.draw(key), take(replicas.positions, -1))
        possible = jnp.isfinite(logdensity)
        base = jnp.where(possible, self.logdensity(position), 0).astype(replicas.base.dtype)
        replicas = replicas.with_row(-1, position, jnp.where(possible, logdensity, -np.inf), base)
        return replicas, Fault.BAD_REFERENCE.when(~jnp.isfinite(base))
