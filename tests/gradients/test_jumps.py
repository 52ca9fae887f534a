"""A jump that moves with the parameters is refused, and one that stands still is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from jmcmc.core.staging import stage
from jmcmc.core.target import bind_target
from jmcmc.gradients import jumps
from jmcmc.gradients.branches import PARAMETERS, POSITION, can_move_step
from tests.gradients.targets import KEY, ONE, agrees, gamma


def truncated(rate, high, **options):
    def logdensity(x):
        return stats.uniform.logpdf(x, 0, high) - rate * x

    return jm.expectation(
        KEY, lambda x: x, logdensity, 0.5, jm.Metropolis(1.0), draws=5000, **options
    )


@pytest.mark.quick
def test_a_hidden_bound():
    with pytest.raises(ValueError, match=r"hidden bound.*support="):
        jax.grad(lambda high: truncated(ONE, high).value)(2 * ONE)
    # The slope in the rate is minus the variance, which the bound does not spoil.
    agrees(jm.derivative(truncated)(ONE, 2 * ONE), 1 / np.sinh(1) ** 2 - 1, 0.01)


def test_under_jit_only_the_guilty_parameter_gets_nan():
    warm = truncated(ONE, 2 * ONE)

    def mean(rate, high):
        def logdensity(x):
            return stats.uniform.logpdf(x, 0, high) - rate * x

        estimate = jm.expectation(KEY, lambda x: x, logdensity, warm, draws=5000)
        return estimate.value, estimate

    (by_rate, by_high), estimate = jax.jit(jax.grad(mean, (0, 1), has_aux=True))(ONE, 2 * ONE)
    assert by_rate < 0 and np.isnan(by_high) and np.isfinite(estimate.value)
    assert not estimate.ok and "hidden bound" in estimate.problems[0]


def test_a_step_in_f():
    with pytest.raises(ValueError, match="f has a step"):
        jax.grad(lambda cut: gamma(ONE, f=lambda x: jnp.where(x > cut, x, 0)).value)(3 * ONE)


def test_a_finite_jump_in_the_density():
    def mean(cut, rise):
        def logdensity(x):
            return jnp.where(x > cut, rise, 0) - x**2 / 2

        return jm.expectation(KEY, lambda x: x, logdensity, 0.0, jm.Metropolis(2.4), draws=5000)

    with pytest.raises(ValueError, match="log-density has a jump"):
        jax.grad(lambda cut: mean(cut, ONE).value)(0 * ONE)
    # Its height may change. The mean is sqrt(2 / π) tanh(rise / 2).
    slope = jm.derivative(lambda rise: mean(0 * ONE, rise))(ONE)
    agrees(slope, (2 * np.pi) ** -0.5 / np.cosh(0.5) ** 2, 0.02)


def search(find, theta, logdensity, f=None, support=jm.real, transport=False):
    """Whether `find` objects, given uniform draws on the unit cube."""
    draws = np.random.default_rng(0).random((1000, 20), np.float32)

    @jax.jit
    def objects(theta):
        bounds = support(theta) if callable(support) else support
        target = bind_target(lambda x: logdensity(x, theta), bounds, draws[0])
        model = jumps.Model(target, f and stage(lambda x: f(x, theta), draws[0]))
        leaves = jax.tree.leaves(model)
        varied = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        return find(model, jumps.Lines.among(target, jnp.asarray(draws)), varied, transport).any()

    return objects(theta * ONE)


def below(margin, outside=-np.inf):
    return jnp.where(margin > 0, 0, outside).sum()


@pytest.mark.parametrize(
    ("theta", "logdensity", "options", "moves"),
    [
        (0, lambda x, t: below(x[7] - t, -1e10), {}, True),
        (1, lambda x, t: 0.5 * jnp.log(t - x[0]), {}, True),
        (1e-4, lambda x, t: below(x[0] / t) + jnp.log(t), {}, False),
        (1, lambda x, t: below(x[0]) + t, {"transport": True}, True),
        (
            1,
            lambda x, t: -0.9 * jnp.log(t - x).sum(),
            {"support": lambda t: jm.interval(0, t)},
            False,
        ),
    ],
)
def test_walls(theta, logdensity, options, moves):
    assert search(jumps.moving_walls, theta, logdensity, **options) == moves


def bowl(x):
    """As steep as a density whose draws have this spread, and no parabola."""
    return -jnp.cosh(4 * (x - 0.4)).sum()


@pytest.mark.parametrize(
    ("logdensity", "options", "moves"),
    [
        (lambda x, t: bowl(x) + 0.2 * (x[7] > 0.7 * t) + below(x[0]), {}, True),
        (lambda x, t: bowl(x) + (x[7] > 0.7), {"support": lambda t: jm.interval(0, t)}, True),
        (lambda x, t: bowl(x) + t * (x[7] > 0.7), {"transport": True}, True),
        (lambda x, t: bowl(x) + t * (x[7] > 0.7) + jax.nn.leaky_relu(9 * x - t).sum(), {}, False),
        (lambda x, t: 1e6 + bowl(x) + jax.nn.elu(x - t).sum(), {"transport": True}, False),
    ],
)
def test_ledges(logdensity, options, moves):
    assert search(jumps.moving_ledges, 1, logdensity, **options) == moves


@pytest.mark.parametrize(
    ("function", "can"),
    [
        (lambda x, t: stats.gamma.logpdf(x, 2, scale=t), False),
        (lambda x, t: stats.gamma.logpdf(x, 2, loc=t), True),
        (lambda x, t: jax.checkpoint(lambda x, t: t * (x > 0) * (t > 0))(x, t), False),
        (lambda x, t: jax.lax.fori_loop(0, 2, lambda i, y: y * t * jnp.ones(2)[i], x), False),
        (lambda x, t: jax.lax.fori_loop(0, 2, lambda i, y: jnp.floor(y) + t, x), True),
        (lambda x, t: jnp.arange(3.0)[(x * t).astype(int)], True),
    ],
)
def test_only_a_step_in_both_the_position_and_the_parameters_is_searched_for(function, can):
    assert can_move_step(function, (ONE, ONE), [POSITION, PARAMETERS]) == can


@pytest.mark.parametrize(
    ("f", "options", "moves"),
    [
        (lambda x, t: jnp.where(x[0] > 0.3, t - 1.02, 0), {}, False),
        (lambda x, t: jax.nn.leaky_relu(2 * x - t), {}, False),
        (lambda x, t: 20 * x[1] ** 2 + (x[0] > 0.3 * t), {}, True),
        (lambda x, t: 1.0 * (x[0] > 0.3), {"support": lambda t: jm.interval(0, t)}, True),
    ],
)
def test_steps(f, options, moves):
    assert search(jumps.moving_steps, 1, lambda x, t: 0.0, f, **options) == moves
