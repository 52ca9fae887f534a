"""Targets with known derivatives, shared so that their samplers compile once."""

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm

KEY = jax.random.key(0)
ONE = jnp.float32(1)


def agrees(estimate, truth, precision):
    """Within four standard errors, which must be below `precision` for that to mean much."""
    value, stderr = (
        np.array(jax.tree.leaves(x)).ravel() for x in (estimate.value, estimate.stderr)
    )
    np.testing.assert_array_less(abs(value - np.ravel(truth)), 4 * stderr + 1e-5)
    np.testing.assert_array_less(stderr, precision)


def gamma_density(rate):
    """Gamma(3, rate), whose Z is 2 / rate**3."""
    return lambda x: 2 * jnp.log(x) - rate * x


def gamma(rate, key=KEY, init=1.0, f=lambda x: x, **options):
    """Its mean is 3 / rate."""
    return jm.expectation(key, f, gamma_density(rate), init, support=jm.positive, **options)
