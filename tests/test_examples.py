import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import jmcmc as jm
from examples import (
    batch_reactor,
    change_point,
    cipher,
    denoising,
    gaussian_mixture,
    own_loop,
    pump_failures,
)
from tests.checks import assert_mean, assert_moments, key


@pytest.mark.quick
def test_pump_failures_match_quadrature():
    result = pump_failures.main()
    assert result.ok
    assert_moments(result.draws["alpha"], 0.6972, 0.2708)
    assert_moments(result.draws["beta"], 0.9268, 0.5428, within=0.25)
    assert_mean(result.draws["rates"][..., ::9], [0.05982, 1.9898], [0.002, 0.03])


@pytest.mark.parametrize("seed", range(3))
def test_the_batch_reactor_mixes_from_the_prior_with_no_tuning(seed):
    result = batch_reactor.main(seed)
    assert result.ok and max(result.rhat.values()) < 1.01
    for name, value in batch_reactor.truth.items():
        assert abs(result.mean[name] - value) < 4 * result.sd[name]
    assert np.corrcoef(result.draws["log_a"].ravel(), result.draws["energy"].ravel())[0, 1] > 0.999


def test_the_reactor_model_solves_its_equations():
    p = batch_reactor.truth

    def slope(time, amounts):
        formed = amounts[0] * np.exp(p["log_a"] - p["energy"] / (8.314 * (320 + time / 120)))
        return -formed, formed - p["k2"] * amounts[1]

    times = batch_reactor.times
    exact = integrate.solve_ivp(slope, (0, 3600), (p["feed"], 0), t_eval=times, rtol=1e-8).y.T
    np.testing.assert_allclose(batch_reactor.concentrations(p), exact, atol=1e-4)


def test_the_change_point_matches_its_exact_posterior():
    days, counts = np.arange(1, 80), change_point.counts
    shapes = 2 + np.stack([np.cumsum(counts)[:-1], counts.sum() - np.cumsum(counts)[:-1]])
    rates = 1 + np.stack([days, 80 - days])
    chances = special.softmax((special.gammaln(shapes) - shapes * np.log(rates)).sum(0))
    draws = change_point.main().draws
    assert_mean(draws["day"], chances @ days, 0.5)
    assert_mean(draws["rates"], (shapes / rates) @ chances, 0.04)


def test_the_gaussian_mixture_has_its_mean():
    expected = jnp.dot(gaussian_mixture.weights, gaussian_mixture.centres)
    assert_mean(gaussian_mixture.main().draws, np.asarray(expected), 0.2)


@pytest.mark.slow
def test_the_cipher_is_broken_though_a_short_run_doubts_it():
    with pytest.warns(jm.SamplingWarning, match="round trips"):
        result, text = cipher.main(draws=300, engine="scan")
    # A rare letter may be in doubt. Which ones depends on the corpus, and so on Python's version.
    share = (cipher.letters(text) == cipher.letters(cipher.MESSAGE)).mean()
    found = (np.asarray(result.draws).reshape(-1, 27, 1) == np.arange(27)).mean(0).argmax(1)
    true = np.argsort(np.random.default_rng(0).permutation(27))
    assert share > 0.98 or abs(cipher.logdensity(found) - cipher.logdensity(true)) < 1


@pytest.mark.slow
def test_denoising_agrees_with_the_sampler_for_potts_models():
    field = -((denoising.noisy[..., None] - np.arange(3)) ** 2) / (2 * denoising.NOISE**2)
    grid = jm.spins.lattice((64, 64), periodic=False)
    model = jm.spins.Potts(grid, 3, 1.0, denoising.COUPLING, field)
    other = jm.sample(key(), model, denoising.rounded, keep=lambda x: x.mean(1))
    result = denoising.main()
    assert result.ok and (np.round(result.mean) != denoising.image).mean() < 0.03
    rows = np.asarray(result.draws).mean(-1)
    errors = np.hypot(jm.diagnostics.mcse(rows), other.mcse)
    assert (abs(rows.mean((0, 1)) - other.mean) < 4.5 * errors).all()


def test_a_kernel_in_ones_own_loop():
    draws, accepted = own_loop.main()
    assert_moments(draws, 3, 3**0.5, within=0.05)
    assert accepted.mean() == pytest.approx(0.44, abs=0.05)
