"""The examples, each against an answer found another way."""

import functools

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import jmcmc as jm
from examples import (
    batch_reactor,
    empirical_bayes,
    energy_model,
    ising_couplings,
    reactor_sensitivity,
    tune_proposal,
)


@pytest.mark.slow
def test_energy_model():
    fits = energy_model.main()
    assert fits["truth"] - fits["network"] < 0.1 * (fits["truth"] - fits["best Gaussian"])


def test_ising_couplings():
    products, chances = ising_couplings.products, ising_couplings.weights
    information = ising_couplings.SAMPLES * np.cov(products.T, aweights=chances, ddof=0)
    errors = np.sqrt(np.diag(np.linalg.inv(information)))
    np.testing.assert_array_less(abs(ising_couplings.main() - ising_couplings.truth), 4 * errors)


@pytest.mark.slow
def test_empirical_bayes():
    effects = np.linspace(-6, 6, 2001)[:, None]
    likelihood = stats.poisson.logpmf(
        empirical_bayes.counts, empirical_bayes.BASE_RATE * np.exp(effects)
    )

    def loss(scale):
        return -special.logsumexp(likelihood + stats.norm.logpdf(effects, 0, scale), 0).sum()

    best = optimize.minimize_scalar(loss, bounds=(0.1, 3)).x
    # The last step alone has 512 draws, each of which gives the scale to about 12%.
    assert abs(empirical_bayes.main() / best - 1) < 4 * 0.12 / np.sqrt(512)


@pytest.mark.slow
def test_reactor_sensitivity():
    slopes = reactor_sensitivity.main()
    assert slopes.ok
    prior = jax.tree.map(jax.numpy.asarray, reactor_sensitivity.PRIOR)
    logdensity = functools.partial(batch_reactor.logdensity, **prior)
    draws = jm.sample(jax.random.key(1), logdensity, slopes, thin=30).draws
    yields = np.asarray(jax.jit(jax.vmap(jax.vmap(reactor_sensitivity.final_yield)))(draws), float)
    mean, sd = reactor_sensitivity.PRIOR.values()
    z = (np.asarray(draws["log_a"], float) - mean) / sd
    for name, score in zip(reactor_sensitivity.PRIOR, [z / sd, z**2 / sd], strict=True):
        by_chain = ((yields - yields.mean()) * (score - score.mean())).mean(1)
        assert abs(slopes.value[name] - by_chain.mean()) < 4 * stats.sem(by_chain)
        assert slopes.stderr[name] < stats.sem(by_chain)


def test_tune_proposal():
    scale, acceptance = tune_proposal.main()
    # A step of length r, in sds, is accepted with chance 2 Φ(-r / 2).
    lengths = stats.chi.ppf((np.arange(2000) + 0.5) / 2000, len(scale))

    def chance(size):
        return 2 * stats.norm.cdf(-size * lengths / 2).mean()

    best = optimize.minimize_scalar(lambda size: -(size**2) * chance(size), bounds=(0.5, 4)).x
    np.testing.assert_allclose(scale / tune_proposal.SDS, best, rtol=0.1)
    np.testing.assert_allclose(acceptance, chance(best), atol=0.02)
