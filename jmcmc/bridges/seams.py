"""Cut each angle's circle opposite its mode, and not at ±π, where chains may need to cross."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.bridges.circle import Circle, inside, wrapped
from jmcmc.core.support import Bounded, Support
from jmcmc.core.target import Target
from jmcmc.pytree import is_traced, select, take
from jmcmc.tracing.staging import Staged

Position = dict[str, jax.Array]
_FULL_TURNS = 2 * math.pi, 360.0
_STARTS, _STEPS = 8, 300
_FIRST_RATE, _LAST_RATE = 0.3, 0.01
# How far the log-density may differ between the two ends, and that as a share of its size.
_SEAM_GAP, _SEAM_ROUNDING = 0.1, 1e-5


def angles(support: dict[str, Support]) -> tuple[str, ...]:
    """The sites whose range is a full turn, whether or not the model calls them circular."""

    def is_full_turn(interval: Support) -> bool:
        if not isinstance(interval, Bounded) or is_traced(interval):
            return False
        if interval.low is None or interval.high is None:
            return False
        width = np.asarray(interval.high) - np.asarray(interval.low)
        return any(np.allclose(width, turn, rtol=1e-3) for turn in _FULL_TURNS)

    return tuple(name for name, interval in support.items() if is_full_turn(interval))


def reopened(target: Target, start: Staged, names: tuple[str, ...]) -> dict[str, Support]:
    """The supports of the sites in `names`, as circles."""
    turns = _turns(target, start, names)
    return {name: Circle(target.support[name], turns[name]) for name in names}


class _Unrolled(Support):
    """An angle in radians, with no cut. Its coordinates are not unique, so it is only climbed."""

    interval: Bounded

    def _radius(self) -> Any:
        return (self.interval.high - self.interval.low) / (2 * math.pi)

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        return wrapped(z * self._radius(), self.interval), jnp.zeros((), z.dtype)

    def unconstrain(self, x: jax.Array) -> jax.Array:
        return x / self._radius()


@functools.partial(jax.jit, static_argnames="names")
def _turns(target: Target, start: Staged, names: tuple[str, ...]) -> Position:
    target, start = jax.lax.stop_gradient((target, start))
    starts = jax.vmap(start)(jax.random.split(jax.random.key(0), _STARTS))
    support = target.support | {name: _Unrolled(target.support[name]) for name in names}
    try:
        tops, heights = jax.vmap(functools.partial(_climb, target.replace(support=support)))(starts)
    except (TypeError, ValueError, NotImplementedError):
        tops, heights = starts, jax.vmap(target)(starts)  # It has no gradient.
    mode = take(tops, heights.argmax())

    def turn(name: str) -> jax.Array:
        interval = target.support[name]
        off_centre = mode[name] - (interval.low + interval.high) / 2
        return jnp.where(_is_seamless(target, mode, name), off_centre, 0)

    return {name: turn(name) for name in names}


def _climb(target: Target, start: Position) -> tuple[Position, jax.Array]:
    """The highest point that Adam (Kingma and Ba 2015) reaches, and its height."""

    @jax.value_and_grad
    def height(z: jax.Array) -> jax.Array:
        position, log_jacobian = target.constrain(z, start)
        return target(position) + log_jacobian

    def step(loop: tuple[Any, ...], rate: jax.Array) -> tuple[tuple[Any, ...], None]:
        z, mean, square, best = loop
        value, gradient = height(z)
        is_sound = jnp.isfinite(value) & jnp.isfinite(gradient**2).all()
        best = select(is_sound & (value > best[1]), (z, value.astype(z.dtype)), best)
        mean = jnp.where(is_sound, 0.8 * mean + 0.2 * gradient, 0)
        square = jnp.where(is_sound, 0.9 * square + 0.1 * gradient**2, square)
        z = jnp.where(is_sound, z + rate * mean / (jnp.sqrt(square) + 1e-12), best[0])
        return (z, mean, square, best), None

    z = target.unconstrain(start)
    first = z, jnp.zeros_like(z), jnp.zeros_like(z), (z, jnp.full((), -np.inf, z.dtype))
    rates = jnp.asarray(np.geomspace(_FIRST_RATE, _LAST_RATE, _STEPS), z.dtype)
    z, value = jax.lax.scan(step, first, rates)[0][-1]
    return target.constrain(z, start)[0], value


def _is_seamless(target: Target, mode: Position, name: str) -> jax.Array:
    """Whether the density is the same at both ends. If not, the ends are a wall, and must stay."""
    interval, x = target.support[name], mode[name]
    ends = inside(jnp.stack([jnp.full_like(x, -np.inf), jnp.full_like(x, np.inf)]), interval)
    # Half the entries at a time, since a density of their differences is the same at both ends.
    even = np.arange(x.size).reshape(x.shape) % 2 == 0
    trials = jnp.concatenate([jnp.where(even, ends, x), jnp.where(even, x, ends)])
    low, high = jax.lax.map(lambda x: target(mode | {name: x}), trials).reshape(2, 2).T
    return (abs(high - low) < _SEAM_GAP + _SEAM_ROUNDING * jnp.minimum(abs(low), abs(high))).all()
