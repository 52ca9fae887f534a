"""Known derivatives, in float32, with and without a large constant in the energy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from tests.gradients.targets import KEY, ONE, agrees

OFFSETS = jnp.float32(0), jnp.float32(1e5)


def check_orders(estimate, at, truths, precisions):
    """Slope and curvature in forward mode, with error bars. Reverse mode must give the same."""
    for offset in OFFSETS:
        slope = jm.derivative(estimate)
        forward = slope(at, offset), jm.derivative(slope)(at, offset)
        for order, truth, precision in zip(forward, truths, precisions, strict=True):
            assert order.ok
            agrees(order, truth, precision)

        total = jax.grad(lambda x, offset: estimate(x, offset).value.sum())
        rounding = np.finfo(np.float32).eps * float(offset) + 1e-4
        np.testing.assert_allclose(
            jax.value_and_grad(total)(at, offset),
            [order.value.sum() for order in forward],
            rtol=rounding,
            atol=rounding,
        )


@pytest.mark.slow
def test_normal():
    def moments(sd, offset):
        def f(x):
            return jnp.stack([x**2, jnp.cos(x)])

        return jm.expectation(KEY, f, lambda x: -(x**2 / 2 + offset) / sd**2, 0.0, draws=20_000)

    truths = [3, -0.4870], [2, 1.25 * np.exp(-(1.5**2) / 2)]
    check_orders(moments, 1.5 * ONE, truths, [0.08, 0.4])


def test_mixture_weight():
    def mean(w, offset):
        def logdensity(x):
            left, right = jnp.exp(stats.norm.logpdf(x - np.array([-2, 2])))
            return jnp.log(w * left + (1 - w) * right) - offset

        return jm.expectation(KEY, lambda x: x, logdensity, 0.0, jm.Metropolis(4.0), draws=20_000)

    check_orders(mean, 0.3 * ONE, [-4, 0], [0.05, 0.3])


@pytest.mark.slow
def test_uniform_with_a_moving_bound():
    def moments(high, offset):
        def f(x):
            return jnp.stack([x, x**2])

        support = jm.interval(0, high)
        sampler = jm.Metropolis(4.0)
        return jm.expectation(
            KEY, f, lambda x: -offset * high, 0.5, sampler, support=support, draws=20_000
        )

    check_orders(moments, 2 * ONE, [[0.5, 4 / 3], [0, 2 / 3]], [0.02, 0.02])


def energy(spins):
    return -(spins * (jnp.roll(spins, 1, 0) + jnp.roll(spins, 1, 1))).sum()


def ising(function, beta, offset):
    options = {"support": jm.discrete([-1, 1]), "chains": 32, "draws": 2000}
    return function(lambda s: -beta * (energy(s) + offset), np.ones((4, 4), int), **options)


@pytest.mark.slow
def test_ising_energy():
    def mean(beta, offset):
        function = functools.partial(jm.expectation, KEY, lambda s: energy(s) + offset)
        return ising(function, beta, offset).map(lambda total: total - offset)

    agrees(mean(0.4 * ONE, OFFSETS[1]), -22.065864, 0.2)
    check_orders(mean, 0.4 * ONE, [-81.251523, 326.915546], [1.5, 15])


def test_ising_log_z():
    def log_z(beta, offset):
        return ising(functools.partial(jm.relative_log_normalizer, KEY), beta, offset)

    for offset in OFFSETS:
        zero = log_z(0.4 * ONE, offset)
        assert zero.value == zero.stderr == 0
        agrees(jm.derivative(log_z)(0.4 * ONE, offset), 22.065864 - offset, 0.2)
        agrees(jm.derivative(jm.derivative(log_z))(0.4 * ONE, offset), 81.251523, 1.5)


@pytest.mark.quick
def test_discrete_values_that_move():
    def mean(top):
        support = jm.discrete(jnp.stack([0.0, 1.0, top]))
        return jm.expectation(KEY, lambda x: x, lambda x: -x / 2, 0.0, support=support)

    def exact(top):
        values = jnp.stack([0.0, 1.0, top])
        return jax.nn.softmax(-values / 2) @ values

    agrees(jm.derivative(mean)(2.5 * ONE), jax.jit(jax.grad(exact))(2.5), 0.02)


def test_a_bound_that_another_leaf_sets():
    numpyro = pytest.importorskip("numpyro")

    def model(rate):
        size = numpyro.sample("size", numpyro.distributions.Gamma(3.0, rate))
        numpyro.sample("part", numpyro.distributions.Uniform(0, size * rate**2))

    def mean(rate, chains=None):  # 1.5 * rate
        logdensity, init, support = jm.from_numpyro(model, rate)
        return jm.expectation(KEY, lambda p: p["part"], logdensity, chains or init, support=support)

    slope = jm.derivative(mean)(ONE)
    agrees(slope, 1.5, 0.15)
    # The bound shrinks a hundredfold, and the chains must follow it to start inside.
    agrees(mean(ONE / 10, slope), 0.15, 0.01)
