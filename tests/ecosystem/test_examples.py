import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from examples import equinox_network, numpyro_schools
from tests.checks import assert_mean, assert_moments

SAVE = """
import importlib, sys, numpy
name, path, *constants = sys.argv[1:]
example = importlib.import_module(f"examples.{name}")
result = example.main()
assert result.ok and result.engine == "fused", result.summary()
numpy.savez(path, **result.draws, **{name: getattr(example, name) for name in constants})
"""


def run_apart(name, folder, *constants):
    """The draws and some constants of an example that changes settings for its whole process."""
    command = [sys.executable, "-c", SAVE, name, folder / "run.npz", *constants]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return np.load(folder / "run.npz")


def moments(values, log_weights):
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights) ** 0.5


@pytest.mark.slow
def test_the_schools_match_quadrature():
    result = numpyro_schools.main()
    effects, errors = numpyro_schools.effects, numpyro_schools.errors
    mu, tau = np.meshgrid(np.linspace(-20, 30, 100), np.arange(0.05, 80, 0.1))
    spread = np.hypot(tau[..., None], errors)
    log_weights = stats.norm.logpdf(effects, mu[..., None], spread).sum(-1)
    log_weights += stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(tau, 0, 5)
    first = mu + (tau / spread[..., 0]) ** 2 * (effects[0] - mu)
    assert result.ok and result.engine == "fused"
    assert_moments(result.draws["mu"], *moments(mu, log_weights))
    assert_mean(result.draws["tau"], moments(tau, log_weights)[0], 0.5)
    assert_mean(result.draws["theta"][..., 0], moments(first, log_weights)[0], 0.7)


@pytest.mark.slow
def test_growth_matches_quadrature_of_the_exact_solution(tmp_path):
    run = run_apart("diffrax_growth", tmp_path, "times", "log_counts", "NOISE")
    rate, capacity = np.meshgrid(np.linspace(0.6, 1.1, 200), np.linspace(25, 60, 200))
    decay = np.exp(-rate[..., None] * run["times"])
    path = -np.log(decay + (1 - decay) / capacity[..., None])
    log_weights = stats.norm.logpdf(run["log_counts"], path, run["NOISE"]).sum(-1)
    log_weights -= rate + capacity / 100
    assert_moments(run["rate"], *moments(rate, log_weights))
    assert_moments(run["capacity"], *moments(capacity, log_weights))


@pytest.mark.slow
def test_the_network_fits_its_data_and_is_unsure_beyond_them():
    result = equinox_network.main()
    mean, sd = result.mean["prediction"], result.sd["prediction"]
    assert result.ok and (sd[:3] < 0.2).all() and sd[3] > 3 * sd[:3].max()
    assert (abs(mean - np.sin(1.5 * equinox_network.grid))[:3] < 3 * sd[:3]).all()


@pytest.mark.skipif(not importlib.util.find_spec("pymc"), reason="needs PyMC")
def test_the_pymc_model_matches_its_conjugate_posterior(tmp_path):
    run = run_apart("pymc_counts", tmp_path, "counts")
    shape, rate = 2 + run["counts"].sum(), 1 + len(run["counts"])
    assert_moments(run["rate"], shape / rate, shape**0.5 / rate)
    assert_mean(run["chance_of_none"], (rate / (rate + 1)) ** shape, 0.01)
