"""`jm.expectation` as a layer: transformations, pytrees, persistent chains and refusals."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from tests.gradients.targets import KEY, ONE, agrees, gamma, gamma_density

SHORT_RUNS = pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")


@pytest.mark.quick
def test_modules_as_parameters_and_a_pytree_from_f():
    class Gamma(eqx.Module):
        rate: jax.Array

        def __call__(self, x):
            return gamma_density(self.rate)(x)

    def means(model):
        def f(x):
            return {"scaled": model.rate**2 * x, "small": x < 2}

        return jm.expectation(KEY, f, model, 1.0, support=jm.positive)

    slope = jm.derivative(means, jacobian=jax.jacrev)(Gamma(ONE))
    agrees(slope, [3, 4 * np.exp(-2)], [0.3, 0.02])
    gradient = eqx.filter_grad(lambda model: means(model).value["small"])(Gamma(ONE))
    np.testing.assert_allclose(gradient.rate, slope.value["small"].rate, rtol=1e-4)


def test_a_flax_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.

    class Gamma(nnx.Module):
        def __init__(self):
            self.rate = nnx.Param(ONE)

        def __call__(self, x):
            return gamma_density(self.rate[...])(x)

    def mean(model):
        return jm.expectation(KEY, lambda x: x, model, 1.0, support=jm.positive).value

    expected = jax.grad(lambda rate: gamma(rate).value)(ONE)
    np.testing.assert_allclose(nnx.grad(mean)(Gamma()).rate[...], expected, rtol=1e-5)


def test_map_and_interval():
    logarithm = gamma(ONE).map(jnp.log)
    agrees(logarithm, np.log(3), 0.02)
    low, high = logarithm.interval(0.95)
    np.testing.assert_allclose(high - low, 2 * 2.0395 * logarithm.stderr, rtol=1e-3)
    assert "4 chains of 1000 draws" in repr(logarithm.result)


@pytest.mark.quick
def test_second_derivatives_through_a_scan_of_vmapped_estimates():
    warm = gamma(ONE)

    def total(rate):
        def step(chains, key):
            chains = gamma(rate, key, chains, draws=5000)
            return chains, chains.value

        return jax.lax.scan(step, warm, jax.random.split(KEY, 4))[1].mean()

    rates = jnp.array([1.0, 1.5])
    slopes, curvatures = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(total))))(rates)
    # Four times the errors of 80,000 draws, at one effective draw in three.
    np.testing.assert_allclose(slopes, -3 / rates**2, rtol=4 * 2 / np.sqrt(80_000 / 3))
    np.testing.assert_allclose(curvatures, 6 / rates**3, rtol=4 * 7 / np.sqrt(80_000 / 3))


@SHORT_RUNS
@pytest.mark.slow
def test_a_training_step_is_traced_once_and_follows_its_support():
    def mean(low, key, init, **options):
        def draw(key, position):
            return low + jax.random.exponential(key)

        return jm.expectation(
            key,
            lambda p: p["x"] + p["y"],
            lambda p: -p["x"] - p["y"] ** 2 / 2,
            init,
            jm.Gibbs({"x": jm.Conditional(draw), "y": jm.Metropolis()}),
            support={"x": jm.interval(low, np.inf)},
            **options,
        )

    traces = []

    @jax.jit
    def step(low, key, chains):
        traces.append(low)
        slope = jm.derivative(mean)(low, key, chains, draws=10)
        return slope, jax.grad(lambda low: mean(low, key, chains, draws=10).value)(low)

    chains = mean(0 * ONE, KEY, {"x": 1.0, "y": 0.0}, draws=50)
    warmed = int(chains.result.state.count[0])
    for turn in 1, 2:
        chains, gradient = step(10 * turn * ONE, jax.random.key(turn), chains)
        np.testing.assert_allclose([chains.value, gradient], 1, rtol=1e-4)
    assert len(traces) == 1
    assert chains.result.state.count[0] == warmed + 20
    with pytest.raises(ValueError, match="Give sampler= again"):
        jm.relative_log_normalizer(KEY, lambda p: -p["x"], chains)


@pytest.mark.slow
def test_transport_cuts_the_variance_of_a_skewed_posterior():
    random = np.random.default_rng(0)
    signed = (random.normal(size=(40, 3)) + np.array([1, 0.5, 0])).astype(np.float32)

    def logdensity(scale, x):
        return jax.nn.log_sigmoid(signed @ x).sum() - ((x / scale) ** 2).sum() / 2

    def mean(scale, **options):
        density = jax.tree_util.Partial(logdensity, scale)
        return jm.expectation(KEY, lambda x: x, density, np.zeros(3), **options)

    @jax.jit
    def exact(scale):
        axis = np.linspace(-3.5, 5, 48)
        grid = np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 3)
        return jax.nn.softmax(jax.vmap(logdensity, (None, 0))(scale, grid)) @ grid

    plain, moved = (jm.derivative(mean)(ONE, transport=way) for way in (False, True))
    agrees(moved, jax.jacfwd(exact)(ONE), 0.01)
    assert (plain.stderr**2).sum() > 5 * (moved.stderr**2).sum()


def test_transport_is_right_at_second_order_in_reverse():
    slope = jax.grad(lambda rate: gamma(rate, transport=True).value)
    first, second = jax.value_and_grad(slope)(ONE)
    # A rate only shifts log x. So the field is exact to first order, and adds no error.
    np.testing.assert_allclose(first, -gamma(ONE).value, rtol=1e-3)
    forward = jm.derivative(jm.derivative(lambda rate: gamma(rate, transport=True)))(ONE)
    np.testing.assert_allclose(second, forward.value, rtol=1e-3)
    agrees(forward, 6, 0.5)


@pytest.mark.slow
def test_invalid_draws_raise_under_grad_and_are_nan_under_jit():
    def mean(offset):
        support = jm.discrete([0, 1])
        return jm.expectation(KEY, lambda k: k, lambda k: offset * (k + 1), 0, support=support)

    with pytest.raises(jm.SamplingError, match="float64"):
        jax.grad(lambda offset: mean(offset).value)(1e8 * ONE)
    slope = jax.jit(jm.derivative(mean))(1e8 * ONE)
    assert np.isnan(slope.value) and not slope.ok and "float64" in slope.problems[0]


def test_an_f_that_is_not_finite_is_reported():
    with pytest.warns(jm.SamplingWarning, match="Check f"):
        assert not gamma(ONE, f=lambda x: jnp.log(x - 1)).ok


@pytest.mark.parametrize("part", [lambda e: e.stderr, lambda e: e.result.state.position.mean()])
def test_only_the_value_has_a_derivative(part):
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda rate: part(gamma(rate)))(ONE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": False}, "neither keep= nor store=False"),
        ({"keep": abs}, "neither keep= nor store=False"),
        ({"chains": 1, "draws": 1}, "from 2"),
        ({"f": 3}, "f must be a function"),
        ({"f": lambda x: {}}, "at least one number"),
        ({"f": lambda x: "x"}, "real numbers"),
        ({"f": lambda x: x > 1, "transport": True}, "no steps"),
        ({"draws": 2, "transport": True}, "needs 40 draws"),
        ({"init": np.ones(501), "transport": True}, "1 to 500"),
        ({"logdensity": None}, "got None"),
        ({"chain": 4}, "chain"),
    ],
)
def test_bad_arguments(options, message):
    arguments = {"f": lambda x: x, "logdensity": lambda x: -x.sum(), "init": 1.0, **options}
    with pytest.raises((TypeError, ValueError), match=message):
        jm.expectation(KEY, **arguments)


def test_derivative_needs_an_estimate():
    with pytest.raises(TypeError, match=r"estimate\.map"):
        jm.derivative(jnp.sin)(1.0)
