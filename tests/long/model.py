"""One skewed model, and calls of it, so that these tests and their subprocesses share programs."""

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm
from tests.checks import assert_moments, assert_trees_equal, key

SHAPES = np.array([3.0, 7.0], np.float32)
INIT = {"rates": [1.0, 1.0], "shift": 0.0}
SUPPORT = {"rates": jm.positive}


def density(shapes=SHAPES, centre=2.0):
    def logdensity(p):
        gammas = (shapes - 1) * jnp.log(p["rates"]) - p["rates"]
        return gammas.sum() - (p["shift"] - centre) ** 2 / 2

    return logdensity


def sample(**options):
    call = {"key": key(), "logdensity": density(), "init": INIT, "support": SUPPORT}
    return jm.sample(**call | options)


def assert_right(result):
    assert_moments(result.draws["rates"], SHAPES, SHAPES**0.5)
    assert_moments(result.draws["shift"], 2, 1)


def assert_same_draws(result, whole):
    """`result` has the first of the draws of `whole`."""
    records = jax.tree.map(
        lambda rows: np.asarray(rows)[:, : result.draw_count],
        (whole.draws, whole.info, whole.logdensity),
    )
    assert_trees_equal((result.draws, result.info, result.logdensity), records)
