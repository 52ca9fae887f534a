"""A run notices what the fused engine gets wrong, and takes neither rounding nor users for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import jmcmc as jm
from jmcmc.engines.fused import arithmetic
from tests.checks import assert_mean, doubtful, key


@pytest.fixture
def wrong_cos(monkeypatch):
    monkeypatch.setitem(arithmetic.ELEMENTWISE, "cosine", arithmetic.ELEMENTWISE["sine"])
    yield
    jax.clear_caches()


def normal(x):
    return -((x - 1) ** 2) / 2


def wavy(p):
    return normal(p["x"]) + jnp.sin(p["x"]) + normal(p["y"])


WALK = jm.Metropolis(2.0)
BLOCKS = jm.Gibbs({"x": jm.MALA(0.8), "y": WALK})
ZEROS = {"x": 0.0, "y": 0.0}


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        ((lambda x: 3e4 + normal(x) + jnp.cos(x), 0.0, WALK), {}, "the log-density d"),
        ((wavy, ZEROS, jm.MALA(0.8)), {}, "gradient"),
        ((wavy, ZEROS, BLOCKS), {}, "gradient"),
        ((normal, 0.0, WALK), {"keep": jnp.cos}, "keep"),
        ((normal, 0.0, WALK), {"keep": lambda x: 3e4 + jnp.cos(x), "store": False}, "keep"),
    ],
    ids=["large density", "gradient", "gradient in a block", "keep", "keep, not stored"],
)
def test_a_mistranslation_is_caught(wrong_cos, arguments, options, named):
    with pytest.raises(jm.SamplingError, match=named):
        jm.sample(key(), *arguments, warmup=0, engine="fused", **options)


@pytest.mark.quick
def test_auto_warns_and_runs_again_on_scan(wrong_cos):
    with pytest.warns(jm.SamplingWarning, match="compute keep differently"):
        result = jm.sample(key(), normal, 1.0, WALK, warmup=0, draws=4000, keep=jnp.cos)
    assert result.ok and result.engine == "scan" and "disagreed" in result.engine.reason
    assert_mean(result.draws, np.cos(1) * np.exp(-0.5), 0.1)


def test_under_jit_a_mistranslation_is_not_ok(wrong_cos):
    result = jax.jit(lambda key: jm.sample(key, normal, 1.0, WALK, warmup=0, keep=jnp.cos))(key())
    assert not result.ok and np.isnan(result.draws).all()


def test_a_mistranslated_checkpoint_stays_refused(wrong_cos, tmp_path):
    for _ in range(2):
        with pytest.raises(jm.SamplingError, match="compute keep differently"):
            jm.sample(key(), normal, 1.0, WALK, warmup=0, keep=jnp.cos, checkpoint=tmp_path / "run")


def poisson(rate):
    return stats.poisson.logpmf(1e5, rate)


@pytest.mark.slow
def test_large_terms_that_cancel_are_no_mistranslation(tmp_path):
    options = {"support": jm.positive}
    stored = jm.sample(key(), poisson, 1e5, checkpoint=tmp_path / "run", **options)
    traced = jax.jit(lambda key: jm.sample(key, poisson, 1e5, **options))(key())
    for result in (stored, traced):
        assert result.engine == "fused"
        assert_mean(result.draws, 1e5 + 1, 60)


def test_nor_are_other_kinds_of_rounding():
    places = np.linspace(0, 1, 20)
    covariance = np.float32(np.exp(-((places[:, None] - places) ** 2)) + 3e-5 * np.eye(20))

    def logdensity(p):
        return stats.binom.logpmf(3e5, 1e6, p)

    def keep(p):
        return {
            "ill-conditioned": jnp.linalg.solve(covariance, p + np.float32(places) ** 5),
            "ratio": jnp.exp(special.gammaln(1e4 + p) - special.gammaln(1e4)),
            "zero": jnp.sin(p) ** 2 + jnp.cos(p) ** 2 - 1,
        }

    options = {"support": jm.interval(0, 1), "keep": keep, "warmup": 0, "draws": 50}
    for seed in range(20):
        result = doubtful(key(seed), logdensity, 0.3, jm.MALA(1e-3), engine="fused", **options)
        assert result.draw_count == 50


class Forgetful(jm.Sampler):
    def step(self, key, target, state):
        return state.replace(position=1 + jax.random.normal(key), info=jm.Info.of(True, 1))


@pytest.mark.parametrize(("engine", "used"), [("auto", "fused"), ("scan", "scan")])
def test_a_stale_logdensity_is_named(engine, used):
    with pytest.warns(jm.SamplingWarning, match="state.logdensity is not") as warned:
        result = jm.sample(key(), normal, 0.0, Forgetful(), warmup=0, engine=engine)
    assert result.engine == used
    assert not any("fused" in str(warning.message) for warning in warned)
