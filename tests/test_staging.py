"""A program is reused only where it would do the same, wherever a function keeps its arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jmcmc as jm
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import stage
from tests.checks import assert_moments

pytestmark = pytest.mark.quick
X = np.float32(0.5)


def with_jvp(f):
    custom = jax.custom_jvp(lambda x: f(x))
    custom.defjvp(lambda x, t: jax.jvp(f, x, t))
    return custom


def with_jvps(f):
    custom = jax.custom_jvp(lambda x: f(x))
    custom.defjvps(lambda t, _, x: t * jax.grad(f)(x))
    return custom


def with_vjp(f):
    custom = jax.custom_vjp(lambda x: f(x))
    custom.defvjp(lambda x: (f(x), x), lambda x, weight: (weight * jax.grad(f)(x),))
    return custom


def with_gradient(f):
    return jax.custom_gradient(lambda x: (f(x), lambda weight: weight * jax.grad(f)(x)))


def in_while(f):
    return lambda x: lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def in_root(f):
    def solve(x):
        return lax.custom_root(lambda y: y - f(x), x, lambda g, y: y - g(y), lambda _, y: y)

    return solve


def in_ode(f):
    return lambda x: odeint(lambda y, t, x: f(x), 0.0, jnp.array([0.0, 1.0]), x)[1]


def beside_callback(f):
    """The data has no derivative, so that of the whole program does not exist."""
    zero, custom = np.zeros(2, np.float32), with_vjp(f)
    return lambda x: custom(x) + jax.pure_callback(np.sum, X, zero)


WRAPPERS = {
    "map": lambda f: lambda x: lax.map(f, x[None])[0],
    "cond": lambda f: lambda x: lax.cond(x > 0, f, jnp.negative, x),
    "checkpoint": jax.checkpoint,
    "while": in_while,
    "custom_jvp": with_jvp,
    "defjvps": with_jvps,
    "custom_vjp": with_vjp,
    "custom_gradient": with_gradient,
    "custom_root": in_root,
    "odeint": in_ode,
    "callback": beside_callback,
    "forward only": lambda f: lambda x: in_while(with_jvp(f))(x),
}


@jax.jit
def value_and_slope(f, x):
    return jax.value_and_grad(f)(x)


@jax.jit
def value_and_slope_forward(f, x):
    return jax.jvp(f, (x,), (jnp.ones_like(x),))


def differentiator(name):
    return value_and_slope_forward if name in ("while", "forward only") else value_and_slope


@pytest.mark.parametrize("hold", [jax.jit, lambda f: f], ids=["jitted", "plain"])
@pytest.mark.parametrize("name", WRAPPERS)
@stable_scan()
def test_new_data_gives_new_values_and_derivatives(name, hold):
    evaluate = differentiator(name)
    for total in (2, 6):
        data = np.full(2, total / 2, np.float32)
        staged = stage(WRAPPERS[name](hold(lambda x, data=data: (x * x * data).sum())), X)
        np.testing.assert_allclose(evaluate(staged, X), [total / 4, total], rtol=1e-4)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_same_function_made_again_is_the_same_program(name):
    first, second = (stage(WRAPPERS[name](lambda x: jax.nn.softplus(x)), X) for _ in range(2))
    assert first.program is second.program


def test_a_rule_given_by_defjvps_to_one_of_jax_s_functions_is_part_of_the_program():
    for slope in (1.0, 2.0):
        rounded = jax.custom_jvp(lax.floor)
        rounded.defjvps(lambda t, *_, slope=slope: slope * t)
        assert value_and_slope(stage(rounded, X), X)[1] == slope


@pytest.mark.parametrize("engine", ["scan", "fused"])
def test_a_density_with_loops_and_custom_derivatives_is_sampled(engine):
    """The log-density of Gamma(3, 2), whose scan would give another if it ran forwards."""

    def logdensity(x):
        rate = lax.scan(lambda c, y: (y - c, None), 0.0, jnp.array([3.0, 1.0]), reverse=True)[0]
        decay = jax.checkpoint(with_vjp(jnp.negative))(x) * rate
        return lax.fori_loop(0, 2, lambda _, total: total + with_jvp(jnp.log)(x), decay)

    setting = jax.config.jax_scan3
    result = jm.sample(jax.random.key(0), logdensity, 1.0, support=jm.positive, engine=engine)
    assert_moments(result.draws, 1.5, 3**0.5 / 2)
    assert jax.config.jax_scan3 == setting
