"""Real posteriors against posteriordb's reference draws. Set POSTERIORDB to a clone to run them."""

import os

import numpy as np
import pytest

import jmcmc as jm
from benchmarks import models
from tests.checks import key

pytestmark = pytest.mark.skipif("POSTERIORDB" not in os.environ, reason="POSTERIORDB is not set")


def assert_right(name, seeds, sampler=None, **options):
    model = models.posterior(name)
    for seed in range(seeds):
        with model.precision():
            arguments = model.logdensity, model.init, sampler
            result = jm.sample(key(seed), *arguments, support=model.support, **options)
        assert result.ok
        for leaf, draws in model.reported(result.draws).items():
            draws, sd = np.asarray(draws), model.sd[leaf]
            allowed = np.maximum(0.1 * sd, 4 * jm.diagnostics.mcse(draws))
            np.testing.assert_array_less(abs(draws.mean((0, 1)) - model.mean[leaf]), allowed)
            np.testing.assert_allclose(draws.std((0, 1)), sd, rtol=0.1)
    return result


@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.slow
def test_the_default_sampler_from_a_plain_start(name):
    assert assert_right(name, seeds=5).engine == "fused"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eight_schools", "kidiq", "garch"])
def test_untuned_metropolis(name):
    assert_right(name, 2, jm.Metropolis(), thin=200)


@pytest.mark.parametrize("name, engine", [("arK", "scan"), ("garch", "fused")])
def test_nuts(name, engine):
    assert_right(name, 2, jm.NUTS(), engine=engine, draws=2000)
