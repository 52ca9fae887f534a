import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import special, stats

import jmcmc as jm
from jmcmc.core.dependent import Dependent
from jmcmc.tracing.scans import stable_scan
from tests.checks import assert_mean, assert_moments, key


def flat(name, constraint, *shape):
    return sample(name, dist.ImproperUniform(constraint, (), shape))


@pytest.mark.slow
def test_draws_follow_a_model_with_moving_bounds_matrices_and_discrete_sites():
    scale = np.array([[2.0, 0.5], [0.5, 1.0]])

    def model(count):
        a = sample("a", dist.Gamma(3, 2))
        with handlers.scope(prefix="inner"):
            b = sample("b", dist.Uniform(0, a).expand([3]))
        numpyro.deterministic("share", b[0] / a)
        sample("spread", dist.Wishart(5.0, scale))
        k = sample("k", dist.Binomial(4, 0.3), infer={"enumerate": "parallel"})
        sample("count", dist.Poisson(1.0 + k), obs=count)

    logdensity, init, support = jm.from_numpyro(model, count=5)
    result = jm.sample(key(), logdensity, init, support=support, keep=logdensity.sites, draws=2000)
    assert result.engine == "fused"
    assert_moments(result.draws["a"], 1.5, 0.75**0.5)
    assert_moments(result.draws["inner/b"], 0.75, (1 - 0.75**2) ** 0.5)
    assert_moments(result.draws["share"], 0.5, 12**-0.5)
    assert_moments(result.draws["spread"], 5 * scale, stats.wishart(5, scale).var() ** 0.5)
    weights = stats.binom.pmf(range(5), 4, 0.3) * stats.poisson.pmf(5, np.arange(1, 6))
    assert_mean(result.draws["k"], np.average(range(5), weights=weights), 0.1)


@pytest.mark.parametrize(
    ("constraint", "shape", "measured"),
    [
        (constraints.less_than(np.array([1.0, -3.0])), (2,), np.s_[:]),
        (constraints.simplex, (3,), np.s_[:-1]),
        (constraints.positive_ordered_vector, (3,), np.s_[:]),
        (constraints.zero_sum(1), (4,), np.s_[:-1]),
        (constraints.corr_cholesky, (3, 3), np.tril_indices(3, -1)),
        (constraints.corr_matrix, (3, 3), np.tril_indices(3, -1)),
        (constraints.lower_cholesky, (2, 2), np.tril_indices(2)),
        (constraints.positive_definite, (3, 3), np.tril_indices(3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_support_maps_onto_its_constraint_with_the_right_volume(constraint, shape, measured):
    support = jm.from_numpyro(lambda: flat("x", constraint, *shape))[2]["x"]

    @jax.jit
    @jax.vmap
    def probe(z):
        x, log_jacobian = support.constrain(z)
        slopes = jax.jacfwd(lambda z: support.constrain(z)[0][measured])(z)
        inside = support.contains(x) & ~support.contains(2.5 - x)
        return x, support.unconstrain(x), log_jacobian, slopes, inside

    free = np.random.default_rng(0).uniform(-1, 1, (20, *support.free_shape(shape)))
    x, back, log_jacobian, slopes, inside = jax.device_get(probe(free))
    assert constraint(x).all() and inside.all()
    np.testing.assert_allclose(back, free, atol=1e-3)
    assert np.ptp(np.linalg.slogdet(slopes)[1] - log_jacobian) < 1e-3
    assert np.ptp(x, axis=0)[support.movable(shape)].all()


def everything(y):
    """Plates, scales, masks, factors, a reparameterisation, a parameter and control flow."""
    mu = flat("mu", constraints.real)
    tau = sample("tau", dist.HalfCauchy(numpyro.param("width", 2.0)))
    with numpyro.plate("group", 2, dim=-2), numpyro.plate("unit", 3):
        with handlers.reparam(config={"theta": LocScaleReparam(0)}):
            theta = sample("theta", dist.Normal(mu, tau))
        with handlers.scale(scale=0.5), handlers.mask(mask=~np.isnan(y)):
            sample("y", dist.Normal(theta, 1), obs=y)
    numpyro.factor("tilt", mu / 3)
    sample("twice", dist.TruncatedNormal(low=jnp.log(jnp.array([1.0, 2.0]))), sample_shape=(2,))
    cond(mu > 0, lambda _: sample("c", dist.Gamma(2)), lambda _: sample("c", dist.Gamma(5)), None)

    def step(level, observed):
        level = sample("level", dist.Normal(level, tau))
        sample("seen", dist.Normal(level, 1), obs=observed)
        return level, numpyro.deterministic("double", 2 * level)

    scan(step, mu, y[0])


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Out-of-support")
@stable_scan()
def test_the_density_and_the_sites_are_numpyros():
    y = np.array([[0.3, 1.0, 2.0], [4.0, np.nan, 1.0]])
    logdensity, init, support = jm.from_numpyro(everything, y)
    assert set(support) == {"mu", "tau", "theta_decentered", "twice", "c", "level"}
    np.testing.assert_allclose(support["twice"].low[0], np.log([1, 2]), atol=1e-6)

    @jax.jit
    @jax.vmap
    def compare(key):
        position = init(key)
        expected, trace = log_density(everything, (y,), {}, position)
        sites = logdensity.sites(position)
        return (logdensity(position), sites), (expected, {n: trace[n]["value"] for n in sites})

    ours, theirs = compare(jax.random.split(key(), 8))
    assert {"theta", "double"} < set(ours[1]) and len(np.unique(ours[0])) == 8
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours, theirs)


def test_bounds_inside_a_scan_confine_the_right_steps():
    def model():
        top = sample("top", dist.Exponential())

        def step(last, floor):
            sample("rung", dist.Uniform(floor, floor + top).expand([2]))
            return sample("rising", dist.Uniform(last, 9)), None

        scan(step, 0.0, jnp.array([10.0, 20.0, 30.0]), reverse=True)

    logdensity, _, support = jm.from_numpyro(model)
    assert isinstance(support["rung"], Dependent) and support["rising"].high == 9
    rung = np.array([[30.5], [20.5], [10.5]]).repeat(2, 1)
    position = {"top": 2.0, "rung": rung, "rising": np.array([1.0, 2.0, 5.0])}
    logdensity = jax.jit(logdensity)
    assert logdensity(position) == pytest.approx(-2 - 6 * np.log(2) - np.log(9 * 8 * 7))
    assert logdensity(position | {"top": 0.4}) == -np.inf
    assert logdensity(position | {"rising": np.array([2.0, 1.0, 5.0])}) == -np.inf


def test_data_outside_a_moving_support_have_no_density_even_with_validation_off():
    def model():
        top = sample("top", dist.Exponential())
        sample("y", dist.Uniform(0, top), obs=np.array([1.0, 3.0]))

    with numpyro.validation_enabled(False):
        logdensity = jax.jit(jm.from_numpyro(model)[0])
        assert not dist.Normal()._validate_args
    assert logdensity({"top": 4}) == pytest.approx(-4 - 2 * np.log(4))
    assert logdensity({"top": 2.0}) == logdensity({"top": -1.0}) == -np.inf


def test_entries_that_obs_mask_leaves_unused_get_a_proper_prior():
    def model():
        sample("y", dist.Normal(np.zeros(2)), obs=np.ones(2), obs_mask=np.array([True, False]))

    logdensity = jax.jit(jm.from_numpyro(model)[0])
    assert logdensity({"y_unobserved": np.array([5, 2])}) == pytest.approx(
        stats.norm.logpdf([1, 5, 2]).sum()
    )


def test_every_chain_gets_a_possible_start_where_the_usual_box_has_none():
    def model(seen):
        top = sample("top", dist.Pareto(1, 1))
        sample("largest", dist.Uniform(0, top), obs=500.0)
        present = sample("present", dist.Bernoulli(0.5).expand([40]))
        sample("seen", dist.Binomial(present, 0.5), obs=seen)

    seen = np.arange(40) % 4 > 0
    init = jm.from_numpyro(model, seen.astype(int))[1]
    starts = jax.jit(jax.vmap(init))(jax.random.split(key(), 64))
    assert (starts["top"] > 500).all() and np.asarray(starts["present"])[:, seen].all()


def test_starts_lie_apart_but_not_far_down_a_cliff():
    def model(steepness):
        numpyro.factor("cliff", -jnp.exp(steepness * flat("x", constraints.real)))

    def starts(steepness):
        init = jm.from_numpyro(model, jnp.asarray(steepness))[1]
        return draw(init, jax.random.split(key(), 200))["x"]

    draw = jax.jit(lambda init, keys: jax.vmap(init)(keys))
    assert stats.kstest(starts(1.0), stats.uniform(-2, 4).cdf).pvalue > 1e-3
    assert starts(10.0).max() < 0.75 and starts(10.0).min() < -1.8


@pytest.mark.slow
def test_new_data_compiles_nothing_and_gives_its_own_posterior(compilations):
    def model(y, shape=2):
        rate = sample("rate", dist.Gamma(shape, 1))
        sample("y", dist.Poisson(rate), obs=y)

    def fit(y, shape):
        logdensity, init, support = jm.from_numpyro(model, y, jnp.asarray(shape))
        return jm.sample(key(), logdensity, init, support=support, engine="scan")

    fit(np.array([0, 1, 0]), 1.0)
    with compilations() as compiled:
        result = fit(np.array([7, 4, 9]), 2.0)
    assert not compiled
    assert_moments(result.draws["rate"], 22 / 4, 22**0.5 / 4)

    slope = jax.jit(jax.vmap(jax.grad(lambda y: jm.from_numpyro(model, y)[0]({"rate": 3.0}))))
    np.testing.assert_allclose(
        slope(np.array([1.0, 4.0])), np.log(3) - special.digamma([2, 5]), atol=1e-5
    )


def test_a_position_must_hold_the_latent_sites():
    logdensity = jm.from_numpyro(lambda: sample("x", dist.Normal().expand([2])))[0]
    assert logdensity.sites({"x": [1, 2]})["x"].tolist() == [1.0, 2.0]
    for wrong in ({"x": 1.0}, {"y": [1, 2]}, [1, 2]):
        with pytest.raises(ValueError, match=r"have shapes \{'x': \(2,\)\}"):
            logdensity(wrong)


def subsampled():
    with numpyro.plate("rows", 100, subsample_size=10):
        sample("x", dist.Normal())


def observing(distribution, value):
    return lambda: (sample("x", dist.Normal()), sample("y", distribution(), obs=value))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsampled, "'rows' subsamples"),
        (handlers.seed(subsampled, 0), "'rows' subsamples"),
        (lambda: sample("x", dist.Delta(1.0).expand([2])), "'x' is a Delta"),
        (lambda: sample("x", dist.ProjectedNormal(np.ones(3))), "ProjectedNormalReparam"),
        (lambda: sample("x", dist.Multinomial(3, np.ones(2) / 2)), "'x' has the support"),
        (lambda: sample("x", dist.Normal(), obs=1.0), "no latent sites"),
        (observing(lambda: dist.Poisson(1), np.array([1, -2])), r"'y' is observed.*index \[1\]"),
        (observing(dist.Normal, np.nan), "'y' is observed outside"),
        (observing(lambda: dist.Normal(0, -1), 1.0), "invalid scale"),
        ("model.py", "which is a function"),
    ],
)
def test_what_cannot_be_right_is_refused(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jm.from_numpyro(model)
