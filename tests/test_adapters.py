"""The protocol of samplers and adapters, as docs/writing-samplers.md gives it to users."""

import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jmcmc as jm
from benchmarks import ablation
from examples.barker import Barker
from jmcmc.adaptation import Covariance, FisherMetric, StepSize, TrajectoryLength
from jmcmc.adaptation.step_size import RobbinsMonro
from tests.checks import assert_moments, assert_trees_equal, doubtful, key

MANUAL = (Path(__file__).parent.parent / "docs" / "writing-samplers.md").read_text()
# Logs of Gamma(4) variables, mixed, and stretched by factors that lie 300 apart.
MIXING = np.array([[0.1, 0.0], [20.0, 30.0]], np.float32)
MEAN, SD = 1.2561177, 0.5327504


def unmixed(x):
    return (x - 3) @ np.linalg.inv(MIXING).T


def logdensity(x):
    return (4 * unmixed(x) - jnp.exp(unmixed(x))).sum()


START = np.full(2, 3.0)


@pytest.mark.quick
@pytest.mark.parametrize("base", [jm.Sampler, jm.Adapter])
def test_the_protocol_is_small_and_documented(base):
    public = {name for name in dir(base) if not name.startswith("_")}
    if base is jm.Adapter:
        public.remove("replace")  # Of every frozen class.
    assert len(public) <= 8
    for name in public:
        assert getattr(base, name).__doc__ and f"`{name}(" in MANUAL


def test_a_tuned_sampler_takes_under_thirty_lines():
    assert len(inspect.getsourcelines(Barker)[0]) < 30


class Walk(jm.Unconstrained):
    scale: float | None = None
    metric: jm.adaptation.Metric | None = None

    def step(self, key, target, state):
        move_key, accept_key = jax.random.split(key)
        z = self.coordinates(state)
        jump = self.scale * self.metric.matvec(jax.random.normal(move_key, z.shape, z.dtype))
        return self.offer(accept_key, target, state, z + jump)

    def adapter(self):
        return StepSize("scale", 0.3), Covariance("metric")


class PlainHMC(jm.Unconstrained):
    step_size: float | None = None
    metric: jm.adaptation.Metric | None = None
    length: float | None = None

    def step(self, key, target, state):
        def force(z):
            return self.metric.rmatvec(jnp.nan_to_num(gradient(z)))

        @jax.grad
        def gradient(z):
            point = target.point(z, state.position)
            return point.logdensity + point.log_jacobian

        def leapfrog(_, pair):
            z, p = pair
            p += self.step_size / 2 * force(z)
            z += self.step_size * self.metric.matvec(p)
            return z, p + self.step_size / 2 * force(z)

        keys, z = jax.random.split(key, 3), self.coordinates(state)
        steps = jnp.clip(2 * jax.random.uniform(keys[0]) * self.length / self.step_size, 1, 50)
        p = jax.random.normal(keys[1], z.shape, z.dtype)
        z, q = jax.lax.fori_loop(0, jnp.ceil(steps).astype(int), leapfrog, (z, p))
        return self.offer(keys[2], target, state, z, (p @ p - q @ q) / 2)

    def adapter(self):
        return (
            StepSize("step_size", 0.8),
            FisherMetric("metric"),
            TrajectoryLength("length", "metric"),
        )


@pytest.mark.parametrize(
    "sampler, rate, options",
    [(Walk(), 0.3, {"warmup": 3000, "thin": 10}), (PlainHMC(), 0.8, {"draws": 2000})],
    ids=["a walk", "HMC"],
)
def test_the_pieces_tune_a_users_own_sampler(sampler, rate, options):
    result = jm.sample(key(), logdensity, START, sampler, **options)
    assert_moments(unmixed(result.draws), MEAN, SD)
    assert result.acceptance[""].mean() == pytest.approx(rate, abs=0.1)
    tuned = result.kernel.sampler
    np.testing.assert_allclose(tuned.metric.sd(), SD * np.linalg.norm(MIXING, axis=1), rtol=0.25)
    assert sampler.metric is None, "the request is never changed"
    if isinstance(sampler, PlainHMC):
        assert 1.4 < tuned.length < 3.2, "a quarter period is 1.57"


def test_without_its_metric_the_walk_is_not_ok():
    sampler = Walk(metric=jm.adaptation.metric.Diagonal(np.ones(2, np.float32)))
    result = doubtful(key(), logdensity, START, sampler, warmup=3000, thin=10)
    assert not result.ok
    assert_trees_equal(result.kernel.sampler.metric, sampler.metric)


@pytest.mark.quick
def test_a_given_setting_is_kept_and_a_missing_one_is_named():
    kernel, _ = jm.warmup(key(), lambda x: -(x**2), 0.0, Barker(0.01))
    assert kernel.sampler.scale == pytest.approx(0.01)
    with pytest.raises(ValueError, match="left out: Barker's scale, HMC's steps"):
        jm.kernel(logdensity, jm.Cycle(Barker(), jm.Gibbs(jm.HMC(0.1))))


@settings(max_examples=20)
@given(st.floats(-25, 25), st.floats(0.1, 0.9))
def test_a_step_size_is_found_from_any_first_guess(log_best, target_accept):
    found = _search(np.float32(log_best), np.float32(target_accept))
    assert abs(found - log_best) < 0.3


@jax.jit
def _search(log_best, target_accept):
    def update(_, state):
        acceptance = target_accept ** jnp.exp(2 * (state.log_factor - log_best))
        return state.update(acceptance, target_accept)

    return jax.lax.fori_loop(0, 200, update, RobbinsMonro.fresh(np.float32)).log_factor


@pytest.mark.parametrize(
    "adapter, error, message",
    [
        (lambda: StepSize("scael", 0.5), TypeError, "learns 'scael', but Own has no such setting"),
        (lambda: StepSize("scale", 55), ValueError, "target_accept must be between 0 and 1"),
        (lambda: "scale", TypeError, r"Own\.adapter\(\) must return an adapter"),
        (lambda: Covariance("scale"), TypeError, r"subclasses jm\.Unconstrained"),
    ],
)
def test_an_unfit_adapter_is_named(adapter, error, message):
    class Own(jm.Sampler):
        scale: float | None = None

        def step(self, key, target, state):
            return state

        def adapter(self):
            return adapter()

    with pytest.raises(error, match=message):
        jm.sample(key(), logdensity, START, Own())


def test_a_sampler_labels_and_checks_itself_inside_a_combinator():
    class Cautious(Barker):
        def traits(self):
            return super().traits()._replace(label="cautious Barker")

        def report(self, memory):
            sentence = "The scale{block} is only {scale:.1f}."
            yield jm.Check(self.scale < 1, {"scale": self.scale}, "small", "doubtful", "", sentence)

    sampler = jm.Gibbs({"a": Cautious(np.float32(0.5))})
    result = doubtful(key(), lambda p: -(p["a"] ** 2), {"a": 0.0}, sampler)
    assert "The scale of block a is only 0.5." in result.problems
    assert "a: cautious Barker" in result.summary()


def test_a_ratio_move_cannot_take_one_entry_of_a_simplex():
    sampler = jm.Gibbs(jm.RatioMetropolis(lambda key, x: (x, 0.0)))
    with pytest.raises(ValueError, match="constrain each other"):
        jm.sample(key(), lambda x: jnp.log(x[0]), np.ones(3) / 3, sampler, support=jm.simplex)


def test_a_traced_run_makes_the_restarts_and_draws_of_an_eager_one():
    def two_modes(x):
        return jnp.logaddexp(-((x - 10) ** 2) / 2, -((x + 10) ** 2) / 2)

    def run(key):
        def init(key):
            return jnp.where(jax.random.uniform(key) < 0.8, -10.0, 10.0)

        return doubtful(key, two_modes, init, jm.Metropolis(), chains=2, draws=50)

    traced, relocated = jax.jit(run), 0
    for seed in range(4):
        eager = run(key(seed))
        np.testing.assert_allclose(traced(key(seed)).draws, eager.draws, rtol=1e-3)
        relocated += eager.draws[0, 0] * eager.draws[1, 0] < 0
    assert relocated >= 3, "two starts alone would differ in one run of three"


@pytest.mark.parametrize("rule", ablation.RULES)
def test_the_ablation_names_rules_that_exist(rule):
    with ablation.without(rule):
        for name, value in ablation.RULES[rule].items():
            *path, attribute = name.split(".")
            assert getattr(__import__(f"jmcmc.{'.'.join(path)}", fromlist="_"), attribute) is value
