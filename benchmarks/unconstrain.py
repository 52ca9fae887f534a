"""A model on one unconstrained vector, as the peers need it. Uses none of jmcmc's transforms."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logit

import jmcmc as jm
from benchmarks.models import UNIT_INTERVAL, Model, Position


class Unconstrained(NamedTuple):
    logdensity: Callable[[jax.Array], jax.Array]
    start: jax.Array
    position: Callable[[jax.Array], Position]


class Transform(NamedTuple):
    forward: Callable[[jax.Array], jax.Array]
    inverse: Callable[[jax.Array], jax.Array]
    log_jacobian: Callable[[jax.Array], jax.Array]  # of the unconstrained value


_TRANSFORMS = [
    (jm.positive, Transform(jnp.exp, jnp.log, jnp.sum)),
    (
        UNIT_INTERVAL,
        Transform(
            jax.nn.sigmoid, logit, lambda u: -(jax.nn.softplus(u) + jax.nn.softplus(-u)).sum()
        ),
    ),
    (
        jm.ordered,
        Transform(
            lambda u: jnp.append(u[0], jnp.exp(u[1:])).cumsum(),
            lambda x: jnp.append(x[0], jnp.log(jnp.diff(x))),
            lambda u: u[1:].sum(),
        ),
    ),
    (
        jm.simplex,
        Transform(
            lambda u: jax.nn.softmax(jnp.append(u, 0)),
            lambda x: jnp.log(x[:-1] / x[-1]),
            lambda u: jax.nn.log_softmax(jnp.append(u, 0)).sum(),
        ),
    ),
]


def unconstrain(model: Model) -> Unconstrained:
    transforms = {
        name: next(transform for known, transform in _TRANSFORMS if known is support)
        for name, support in model.support.items()
    }
    init = {name: jnp.asarray(value, float) for name, value in model.init.items()}
    start, unravel = ravel_pytree(init | {n: t.inverse(init[n]) for n, t in transforms.items()})

    def position(vector: jax.Array) -> Position:
        free = unravel(vector)
        return free | {name: t.forward(free[name]) for name, t in transforms.items()}

    def logdensity(vector: jax.Array) -> jax.Array:
        free = unravel(vector)
        log_jacobian = sum(t.log_jacobian(free[name]) for name, t in transforms.items())
        return model.logdensity(position(vector)) + log_jacobian

    return Unconstrained(logdensity, start, position)
