"""Differentiating draws is refused, and draws that are stopped or unused get in nobody's way.

Most cases are only traced: that is when the refusal, or a wrong one, happens.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import jmcmc as jm
from tests.gradients.targets import KEY, ONE, gamma_density

REFUSAL = r"jm\.expectation"


def kernel(rate, **options):
    return jm.kernel(gamma_density(rate), jm.Metropolis(1.0), jm.positive, **options)


def chain(rate, **options):
    step = kernel(rate, **options)
    keys = jax.random.split(KEY, 3)
    return jax.lax.scan(lambda state, key: (step(key, state), None), step.init(1.0), keys)[0]


def over_vmap(function):
    return jax.grad(jax.jit(lambda x: jax.vmap(function)(x[None])[0]))


REVERSE = {
    "grad": jax.grad,
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(jax.grad(f)),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "grad of jit of vmap": over_vmap,
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}


def stopped_in_a_scan(rate):
    step = kernel(rate)

    def advance(carry, key):
        state = step(key, carry[0])
        return (state, carry[1] + rate**3 * jnp.sign(stop_gradient(state.position)) / 2), None

    return jax.lax.scan(advance, (step.init(1.0), 0.0), jax.random.split(KEY))[0][1]


def unused_from_a_jit(rate):
    def both(rate):
        step = kernel(rate)
        return jax.vmap(step)(jax.random.split(KEY), jax.vmap(step.init)(jnp.ones(2))), rate**3

    return jax.jit(both)(rate)[1]


@pytest.mark.quick
@pytest.mark.parametrize("name", REVERSE)
def test_reverse_mode_raises(name):
    with pytest.raises(TypeError, match=REFUSAL):
        jax.eval_shape(REVERSE[name](lambda rate: chain(rate).position), ONE)


@pytest.mark.quick
@pytest.mark.parametrize("cube", [stopped_in_a_scan, unused_from_a_jit])
def test_stopped_and_unused_states(cube):
    transforms = [jax.jacfwd, *REVERSE.values()]
    derivatives = jax.jit(lambda x: [transform(cube)(x) for transform in transforms])(2 * ONE)
    np.testing.assert_allclose(derivatives, 12)


def test_forward_mode_is_nan_at_each_order():
    slope = jax.jacfwd(lambda rate: chain(rate).position)
    assert np.isnan(jax.jit(lambda rate: [slope(rate), jax.jacfwd(slope)(rate)])(ONE)).all()


def test_starts_and_settings_are_sealed_too():
    def position(start, scale):
        step = jm.kernel(gamma_density(ONE), jm.Metropolis(scale), jm.positive)
        return step(KEY, step.init(start)).position

    for argument in 0, 1:
        with pytest.raises(TypeError, match=REFUSAL):
            jax.eval_shape(jax.grad(position, argument), ONE, ONE)


def test_pathwise_is_plain_autodiff():
    def height(rate):
        return chain(rate, pathwise=True).logdensity

    slope, state = jax.jit(lambda rate: (jax.grad(height)(rate), chain(rate)))(ONE)
    np.testing.assert_allclose(slope, -state.position, rtol=1e-6)


def test_sample_inside_grad():
    def draws(rate):
        return jm.sample(KEY, gamma_density(rate), 1.0, support=jm.positive).draws

    with pytest.raises(TypeError, match=REFUSAL):
        jax.grad(lambda rate: draws(rate).mean())(ONE)
    slope = jax.grad(lambda rate: rate * stop_gradient(draws(rate)).mean())(ONE)
    np.testing.assert_allclose(slope, draws(ONE).mean(), rtol=1e-6)


def test_an_invalid_run_raises_inside_grad():
    def loss(offset):
        jm.sample(KEY, lambda x: offset - x**2, 0.0, jm.Metropolis(1.0), warmup=0, draws=8)
        return offset

    with pytest.raises(jm.SamplingError, match="float64"):
        jax.grad(loss)(1e8 * ONE)


def coin(logit):
    return lambda k: logit * k


def discrete_chain(logit, start=0, **options):
    step = jm.kernel(coin(logit), jm.Enumerate(), jm.discrete([0, 1]), **options)
    keys = jax.random.split(KEY, 3)
    return jax.lax.scan(lambda state, key: (step(key, state), None), step.init(start), keys)[0]


@pytest.mark.quick
@pytest.mark.parametrize("transform", [*REVERSE.values(), jax.jacfwd])
@pytest.mark.parametrize("start", [0, False, 0.0])
def test_a_discrete_kernel_refuses_at_the_call(transform, start):
    def loss(logit):
        return logit * (discrete_chain(logit, start).position > 0)

    with pytest.raises(TypeError, match="stop_gradient on the parameters"):
        jax.eval_shape(transform(loss), ONE)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "run",
    [
        lambda t: jm.sample(KEY, coin(t), 0, support=jm.discrete([0, 1])).draws.mean(),
        lambda t: jm.warmup(KEY, coin(t), 0, support=jm.integer(0, 3))[1].position.mean(),
        lambda t: jm.sample(KEY, lambda x: -((x - t) ** 2), 0.0, keep=lambda x: x > 0).draws.mean(),
    ],
)
def test_a_run_with_discrete_draws_refuses_at_the_call(transform, run):
    with pytest.raises(TypeError, match="stop_gradient on the parameters"):
        transform(run)(ONE)


def test_a_discrete_kernel_takes_stopped_parameters():
    def stopped_inside(logit):
        step = jm.kernel(lambda k: stop_gradient(2 * logit) * k, jm.Enumerate(), jm.integer(0, 1))
        return logit * step(KEY, step.init(0)).position

    def stopped_outside(logit):
        return logit * discrete_chain(stop_gradient(logit)).position

    def pathwise(logit):
        return discrete_chain(logit, pathwise=True).logdensity

    for loss in stopped_inside, stopped_outside, pathwise:
        assert jax.grad(jax.jit(loss))(30 * ONE) == 1
