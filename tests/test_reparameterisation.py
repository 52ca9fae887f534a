"""Warm-up learns a change of variables for funnels and heavy tails, and the draws stay exact."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import stats as exact

import jmcmc as jm
from jmcmc.adaptation import laplace, noncentring
from jmcmc.adaptation.reparameterisation import Reparameterisation, Reparameterised
from jmcmc.adaptation.tails import Tails
from jmcmc.adaptation.traced import Traced
from jmcmc.core.kernel import unbound
from tests.checks import assert_mean, assert_trees_equal, doubtful, key
from tests.long.test_checkpoints import disk_fills

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]) / 4 + 20
NOISE = np.array([15.0, 10, 16, 11, 9, 11, 10, 18]) / 4
INIT, SUPPORT = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(8)}, {"tau": jm.positive}


def normal(*arguments):
    return stats.norm.logpdf(*arguments).sum()


def schools(p, y=Y):
    prior = normal(p["mu"], 20, 5) - p["tau"] + normal(p["theta"], p["mu"], p["tau"])
    return prior + normal(y, p["theta"], NOISE)


def assert_is_schools(draws, y=Y):
    """By quadrature over tau, with all else integrated out."""
    tau = np.linspace(0, 20, 200_001)[1:]
    precision = 1 / (NOISE**2 + tau[:, None] ** 2)
    total = precision.sum(1) + 1 / 25
    mu = (precision @ y + 20 / 25) / total
    log = (np.log(precision) - precision * y**2).sum(1) / 2 + (total * mu**2 - np.log(total)) / 2
    weights = np.exp(log - tau - log.max())
    weights /= weights.sum()
    first = y[0] + (mu - y[0]) * NOISE[0] ** 2 * precision[:, 0]
    assert_mean(draws["tau"], weights @ tau, 0.15)
    assert_mean(draws["mu"], weights @ mu, 0.2)
    assert_mean(draws["theta"][..., 0], weights @ first, 0.25)
    assert_mean(draws["tau"] < tau[np.searchsorted(weights.cumsum(), 0.01)], 0.01, 0.015)


def bound(logdensity, init, support=None):
    kernel, example = unbound(logdensity, jm.HMC(), support).bind(jax.tree.map(jnp.asarray, init))
    return kernel.target, example


def layout_of(logdensity, init, support=None):
    return Traced.of(*bound(logdensity, init, support)).hierarchy.layout


def twenty(p):
    return normal(p["x"]) + normal(np.arange(20.0), p["m"] + p["s"] * p["x"])


@pytest.mark.quick
@pytest.mark.parametrize(
    "logdensity",
    [
        lambda p: normal(p["x"], p["m"], p["s"]),
        lambda p: normal(p["x"], 0, 1 / jnp.sqrt(p["s"])),
        lambda p: -p["s"] * jnp.sum((p["x"] - p["m"]) ** 2) / 2,
        lambda p: -0.5 * jnp.exp(-p["m"]) * (p["x"] @ p["x"]),
        lambda p: -jnp.sum(jnp.square(p["x"] * p["s"])),
        lambda p: stats.laplace.logpdf(p["x"], p["m"], p["s"]).sum(),
        lambda p: stats.t.logpdf(p["x"], 4, p["m"], p["s"]).sum(),
        lambda p: normal(jnp.diff(p["x"]), 0, p["s"]),
        lambda p: normal(p["x"].reshape(4, 5), 0, p["s"] * np.arange(1, 6)),
        lambda p: normal(p["x"], -(p["s"] ** 2) / 2, p["s"]),
        twenty,
    ],
)
def test_a_group_is_found_however_it_is_written(logdensity):
    init = {"m": 0.0, "s": 1.0, "x": np.zeros(20)}
    assert layout_of(logdensity, init, {"s": jm.positive}).groups == (range(2, 22),)


@pytest.mark.quick
@pytest.mark.parametrize(
    "either",
    [
        lambda s, a, b: jnp.where(s > 0.3, a, b),
        lambda s, a, b: jnp.logaddexp(a, b),
        lambda s, a, b: jax.nn.logsumexp(jnp.stack([a, b]), 0),
    ],
)
def test_a_scale_that_only_sometimes_applies_is_not_followed(either):
    """The map would make a neck that the target does not have, and hide the mass in it."""

    def logdensity(p):
        return either(p["s"], *(stats.norm.logpdf(p["x"], 0, s) for s in (p["s"], 0.5))).sum()

    assert not layout_of(logdensity, {"s": 1.0, "x": np.zeros(6)}, {"s": jm.positive}).groups


def test_a_group_is_found_within_one_array():
    layout = layout_of(lambda x: normal(x[0]) + normal(x[1:], 0, jnp.exp(x[0])), np.zeros(5))
    assert layout.groups == (range(1, 5),)


def test_a_regression_has_nothing_to_learn():
    x = np.random.default_rng(0).normal(size=(30, 3))

    def logdensity(p):
        return normal(p["b"]) + stats.cauchy.logpdf(p["s"]) + normal(x[:, 0], x @ p["b"], p["s"])

    assert not any(layout_of(logdensity, {"b": np.zeros(3), "s": 1.0}, {"s": jm.positive}))


def fitted(target, example, point):
    traced, ones = Traced.of(target, example), jnp.ones_like(point)
    groups = jax.jit(lambda: laplace.fit(traced, laplace.Moments(point, 1e6 * ones, ones)))()
    return Reparameterisation.start(target, example).replace(groups=groups, noncentres=np.True_)


@pytest.mark.quick
def test_the_map_has_its_inverse_and_its_jacobian():
    """With nested, non-centred, walking, horseshoe and heavy-tailed groups, and a noise scale."""
    rng = np.random.default_rng(0)
    design = rng.normal(size=(9, 15))

    def logdensity(p):
        s = p["scales"]
        effects = jnp.concatenate([p["top"], p["nested"], s[2] * p["raw"], p["walk"], p["sparse"]])
        return (
            normal(p["top"], jnp.sin(p["mean"]), s[0])
            + stats.t.logpdf(p["nested"], 3, p["top"][np.array([0, 0, 1, 1])], s[1]).sum()
            + normal(p["raw"])
            + normal(jnp.diff(p["walk"]), p["mean"], s[3])
            + normal(p["sparse"], 0, s[0] * p["local"])
            + normal(np.arange(9.0), design @ effects + p["mean"], s[4])
        )

    sizes = {"top": 2, "nested": 4, "raw": 3, "walk": 4, "sparse": 2, "scales": 5, "local": 2}
    with jax.enable_x64():
        init = {name: np.ones(size) for name, size in sizes.items()} | {"mean": 0.0}
        target, example = bound(logdensity, init, {"scales": jm.positive, "local": jm.positive})
        traced, points = Traced.of(target, example), rng.normal(size=(20, 23))
        change = fitted(target, example, jnp.asarray(points[0]))
        change = change.replace(tails=Tails(np.full(4, 0.3), np.full(4, 2.0), np.full(4, 0.5)))

        def check(v):
            jacobian, (x, claimed) = jax.jacfwd(
                lambda v: (lambda both: (both[0], both))(change.forward(traced, v)), has_aux=True
            )(v)
            return *change.inverse(traced, x), claimed, jnp.linalg.slogdet(jacobian)[1]

        back, of_inverse, claimed, true = jax.jit(jax.vmap(check))(points)
    assert len(change.layout.groups) == 5 and traced.hierarchy.noise and any(change.layout.rotated)
    np.testing.assert_allclose(back, points, atol=1e-8)
    np.testing.assert_allclose(claimed, true, atol=1e-8)
    np.testing.assert_allclose(of_inverse, -np.asarray(true), atol=1e-8)


def test_crossed_normal_effects_become_standard_at_any_scales():
    rng = np.random.default_rng(1)
    rows, columns, y = rng.integers(4, size=40), rng.integers(7, size=40), rng.normal(5, 1, 40)

    def logdensity(p):
        prior = normal(p["a"], p["m"], p["s"][0]) + normal(p["b"], 0, p["s"][1])
        return prior + normal(p["m"], 3, 2) + normal(y, p["a"][rows] + p["b"][columns], 0.7)

    with jax.enable_x64():
        init = {"a": np.zeros(4), "b": np.zeros(7), "m": 0.0, "s": np.ones(2)}
        target, example = bound(logdensity, init, {"s": jm.positive})
        moved = Reparameterised.of(target, fitted(target, example, jnp.ones(14)))
        points = np.hstack([rng.normal(size=(30, 12)), rng.uniform(-10, 4, (30, 2))])
        gradients = jax.jit(jax.vmap(lambda v: moved.value_and_gradient(v, example)[1]))(points)
    np.testing.assert_allclose(gradients[:, :12], -points[:, :12], atol=1e-4)


@pytest.fixture(scope="module")
def result():
    return jm.sample(key(), schools, INIT, support=SUPPORT)


def test_a_centred_model_is_right_down_to_its_neck(result):
    assert result.ok and result.engine == "fused"
    assert_is_schools(result.draws)
    assert "reparameterised theta, standardising by the scales in tau" in str(result.summary())


def test_a_copy_carries_on_with_the_same_map(result):
    more = jm.sample(key(1), schools, pickle.loads(pickle.dumps(result)), draws=1000)
    assert_trees_equal(*(r.kernel.sampler.reparameterisation for r in (more, result)))
    assert_is_schools(more.draws)


def test_a_kernel_refuses_a_map_that_was_learned_for_another_hierarchy(result):
    kernel = jm.kernel(lambda p: normal(p["theta"]), result.kernel.sampler, SUPPORT)
    with pytest.raises(ValueError, match="another hierarchy"):
        kernel.init(INIT)


def test_a_pickle_from_before_a_setting_existed_opens():
    older = jm.HMC(0.3)
    del vars(older)["reparameterise"], vars(older)["reparameterisation"]
    assert jax.tree.structure(pickle.loads(pickle.dumps(older))) == jax.tree.structure(jm.HMC(0.3))


@pytest.mark.slow
def test_another_hierarchy_is_tuned_anew(result):
    more = jm.sample(key(1), lambda p: normal(p["theta"], 3) + normal(p["mu"]) - p["tau"], result)
    assert more.kernel.sampler.reparameterisation is None
    assert_mean(more.draws["theta"], 3, 0.15)


@pytest.mark.slow
def test_a_wrong_jacobian_is_caught(monkeypatch):
    right = noncentring._log_jacobian
    monkeypatch.setattr(noncentring, "_log_jacobian", lambda *parts: 0.97 * right(*parts))
    jax.clear_caches()
    draws = doubtful(key(), schools, INIT, jm.HMC(), support=SUPPORT).draws
    jax.clear_caches()
    with pytest.raises(AssertionError, match="not strictly ordered"):
        assert_is_schools(draws)


@pytest.mark.slow
def test_many_short_chains_are_right_and_none_is_taken_for_stranded():
    found = jm.sample(key(), schools, INIT, support=SUPPORT, chains=1024, draws=20)
    assert_is_schools(found.draws)
    assert not any(check.failed for check in found.checks if check.topic == "restarted")


@pytest.mark.slow
def test_it_can_be_turned_off():
    plain = doubtful(key(), schools, INIT, jm.HMC(reparameterise=False), support=SUPPORT)
    assert plain.kernel.sampler.reparameterisation is None and not plain.ok


@pytest.mark.slow
def test_nuts_on_the_scan_engine():
    assert_is_schools(
        jm.sample(key(), schools, INIT, jm.NUTS(), support=SUPPORT, engine="scan").draws
    )


@pytest.mark.slow
def test_under_jit_and_vmap_over_data():
    data = np.stack([Y, 2 * Y - 22])

    def fit(y):
        return jm.sample(key(), lambda p: schools(p, y), INIT, support=SUPPORT)

    results = jax.jit(jax.vmap(fit))(data)
    assert results.ok.all()
    for number, y in enumerate(data):
        assert_is_schools(jax.tree.map(lambda x, n=number: x[n], results.draws), y)


@pytest.mark.slow
def test_a_gibbs_block_whose_location_is_in_another():
    def logdensity(p):
        shifted = p | {"mu": p["mu"] + p["k"]}
        return schools(shifted) + jnp.log(jnp.array([0.2, 0.8]))[p["k"] - 1]

    found = jm.sample(key(), logdensity, INIT | {"k": 1}, support=SUPPORT | {"k": jm.integer(1, 2)})
    assert "reparameterised theta" in str(found.summary())
    assert_is_schools(found.draws | {"mu": found.draws["mu"] + found.draws["k"]})
    assert_mean(found.draws["k"], 1.8, 0.1)


@pytest.mark.slow
def test_a_checkpoint_resumes_within_warm_up(tmp_path, result):
    with disk_fills(after=16):
        jm.sample(key(), schools, INIT, support=SUPPORT, checkpoint=tmp_path)
    resumed = jm.sample(key(), schools, INIT, support=SUPPORT, checkpoint=tmp_path)
    assert_trees_equal(resumed.draws, result.draws)
    assert "reparameterised theta" in str(jm.load(tmp_path).summary())


@pytest.mark.slow
def test_a_random_walk_of_unknown_scale():
    rng, size = np.random.default_rng(2), 60
    y = 5 + np.cumsum(0.05 * rng.normal(size=size)) + 0.5 * rng.normal(size=size)

    def logdensity(p):
        prior = -5 * p["q"] + normal(p["x"][0], 5, 1) + normal(jnp.diff(p["x"]), 0, p["q"])
        return prior + normal(y, p["x"], 0.5)

    found = jm.sample(
        key(), logdensity, {"q": 1.0, "x": np.zeros(size)}, support={"q": jm.positive}
    )
    q, lags = np.linspace(0, 0.6, 1201)[1:], np.minimum.outer(np.arange(size), np.arange(size))
    laws = (
        exact.multivariate_normal(np.full(size, 5), 1 + s**2 * lags + np.eye(size) / 4) for s in q
    )
    weights = np.array([law.pdf(y) for law in laws]) * np.exp(-5 * q)
    assert found.info.steps.mean() < 30
    assert_mean(found.draws["q"], weights @ q / weights.sum(), 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("freedom, size", [(1, 20), (1.5, 10)])
def test_heavy_tails(freedom, size):
    found = jm.sample(key(), lambda x: stats.t.logpdf(x, freedom, 3, 2).sum(), np.zeros(size))
    assert found.ok and "shortening heavy tails" in str(found.summary())
    for far in (10, 100):
        share = (abs(found.draws - 3) > 2 * far).mean(-1)
        assert_mean(share, 2 * exact.t(freedom).sf(far), 0.007)


@pytest.mark.slow
def test_a_centred_numpyro_model():
    numpyro = pytest.importorskip("numpyro")
    laws = numpyro.distributions

    def model():
        mu = numpyro.sample("mu", laws.Normal(20, 5))
        tau = numpyro.sample("tau", laws.Exponential(1.0))
        with numpyro.plate("school", 8):
            theta = numpyro.sample("theta", laws.Normal(mu, tau))
            numpyro.sample("y", laws.Normal(theta, NOISE), obs=Y)

    logdensity, init, support = jm.from_numpyro(model)
    assert_is_schools(jm.sample(key(), logdensity, init, support=support).draws)
