"""A model means the same under any names, and its chains start and move all over its support."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.example_libraries import stax
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import jmcmc as jm
from tests.checks import assert_mean, doubtful, key

SEEN = np.array([True, False])


def run(model, seed=0, **options):
    logdensity, init, support = jm.from_numpyro(model)
    return doubtful(key(seed), logdensity, init, support=support, **options)


@pytest.mark.quick
@pytest.mark.parametrize("names", [("age_unobserved", "age_observed"), ("a", "b")])
@pytest.mark.parametrize("mask", [False, ~SEEN])
def test_hand_made_imputation_keeps_its_mask(names, mask):
    def model():
        missing = sample(names[0], dist.Normal(np.zeros(2)).mask(mask))
        sample(names[1], dist.Normal(1.0), obs=missing)

    x = np.array([5.0, 2.0])
    expected = stats.norm.logpdf(x, 1).sum() + (stats.norm.logpdf(x) * mask).sum()
    assert jax.jit(jm.from_numpyro(model)[0])({names[0]: x}) == pytest.approx(expected)


def test_obs_mask_gives_a_prior_only_to_the_entries_that_it_leaves_unused():
    def model():
        with handlers.scope(prefix="s"), handlers.scale(scale=2.0):
            sample("y", dist.Normal(np.zeros(2)), obs=np.ones(2), obs_mask=SEEN)
        sample("flat", dist.Normal(np.zeros(2)).mask(False), obs=np.ones(2), obs_mask=SEEN)

        def step(_, seen):
            pair = dist.Normal(np.zeros(2), 1 + seen).to_event(1)
            return None, sample("z", pair, obs=jnp.ones(2), obs_mask=seen)

        scan(step, None, jnp.asarray(SEEN), reverse=True)

    position = {
        "s/y_unobserved": [5, 2],
        "flat_unobserved": [3, 4],
        "z_unobserved": [[1, 2], [3, 4]],
    }
    expected = stats.norm.logpdf([1, 1, 2, 2, 5, 3, 1, 2]).sum()
    expected += stats.norm.logpdf([1, 1, 3, 4], 0, 2).sum()
    assert jm.from_numpyro(model)[0](position) == pytest.approx(expected)


def noise():
    return jax.random.normal(numpyro.prng_key())


def hidden():
    with handlers.block():
        return sample("hidden", dist.Normal())


@pytest.mark.parametrize(
    "model",
    [
        lambda: sample("x", dist.Normal(noise())),
        lambda: sample("x", dist.Normal(hidden())),
        lambda: numpyro.deterministic("new", sample("x", dist.Normal()) + noise()),
        lambda: (
            scan(lambda x, _: (sample("x", dist.Normal(x + noise())), None), 0.0, None, 3),
            noise(),
        ),
    ],
)
def test_random_numbers_that_would_be_frozen_are_refused(model):
    with pytest.raises(ValueError, match="prng_key"):
        jm.from_numpyro(model)


def test_keys_may_initialise_parameters_or_go_unused():
    def model():
        network = numpyro.module("network", stax.Dense(1), (2,))
        shift = numpyro.param("shift", jax.random.normal)
        noise()
        return sample("x", dist.Normal(network(jnp.ones(2))[0] + shift))

    expected, _ = numpyro.infer.util.log_density(handlers.seed(model, 0), (), {}, {"x": 0.5})
    assert jm.from_numpyro(model)[0]({"x": 0.5}) == pytest.approx(expected)


MOVES = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0.15, 0, 0.85]])
LEVELS = np.repeat([0.0, 1, 2, 0, 1, 2, 0], 5) + np.random.default_rng(0).normal(0, 0.4, 35)


def cycle(reverse=False):
    def step(stage, level):
        stage = sample("stage", dist.Categorical(jnp.asarray(MOVES)[stage]))
        sample("level", dist.Normal(stage, 0.4), obs=level)
        return stage, None

    scan(step, 0, jnp.asarray(LEVELS), reverse=reverse)


def unrolled_cycle():
    stage = 0
    for step in range(12):
        stage = sample(f"{step:02}", dist.Categorical(jnp.asarray(MOVES)[stage]))


@pytest.mark.parametrize("model", [cycle, lambda: cycle(reverse=True), unrolled_cycle])
def test_starts_spread_over_the_possible_paths(model):
    starts = jax.jit(jax.vmap(jm.from_numpyro(model)[1]))(jax.random.split(key(), 100))
    paths = np.column_stack([np.zeros(100, int), *jax.tree.leaves(starts)])
    assert (MOVES[paths[:, :-1], paths[:, 1:]] > 0).all()
    assert stats.binomtest(int((np.diff(paths) != 0).sum()), paths[:, 1:].size).pvalue > 1e-4


def test_stages_in_a_cycle_follow_the_forward_algorithm():
    likelihoods = stats.norm.pdf(LEVELS[:, None], np.arange(3), 0.4)
    forward, backward = [np.eye(3)[0]], [np.ones(3)]
    for early, late in zip(likelihoods, likelihoods[::-1], strict=True):
        forward.append(forward[-1] @ MOVES * early)
        backward.insert(0, MOVES @ (late * backward[0]))
    laws = np.multiply(forward, backward)[1:]
    laws /= laws.sum(1, keepdims=True)
    for seed in range(4):
        result = run(cycle, seed)
        seen = (np.asarray(result.draws["stage"])[..., None] == np.arange(3)).sum((0, 1))
        # The paths are independent, and each count has both its tails tested.
        tails = np.minimum(stats.binom.cdf(seen, 4000, laws), stats.binom.sf(seen - 1, 4000, laws))
        assert result.ok and tails.min() > 1e-4 / (2 * tails.size)


def heading(prior, centre):
    """The model, and the posterior under a flat prior."""
    bearings = np.angle(np.exp(1j * (centre + np.array([-0.3, 0.1, 0.2, -0.1, 0.15, -0.05]))))

    def model():
        sample("bearings", dist.VonMises(sample("heading", prior), 20.0), obs=bearings)

    resultant = 20 * np.exp(1j * bearings).sum()
    return model, stats.vonmises(abs(resultant), np.angle(resultant))


@pytest.mark.parametrize(
    ("prior", "seam"),
    [(dist.VonMises(0.0, 1e-6), np.pi), (dist.Uniform(0, 2 * np.pi), 0.0)],
    ids=["circular", "uniform"],
)
@pytest.mark.slow
def test_a_heading_at_the_seam_is_sampled_on_both_sides(prior, seam):
    model, exact = heading(prior, seam + 0.04)
    beyond = exact.cdf(seam + 1) - exact.cdf(seam)
    for seed in range(4):
        result = run(model, seed)
        draws = np.asarray(result.draws["heading"])
        assert result.ok and prior.support(draws).all()
        assert_mean(np.sin(draws - seam) > 0, beyond, 0.06)


def test_many_headings_beside_other_sites():
    centres = np.array([3.1, -3.1, 0.5, -2.0])
    bearings = np.angle(np.exp(1j * (centres + np.array([[-0.1], [0.0], [0.1]] * 4))))

    def model():
        concentration = sample("concentration", dist.LogNormal(3, 2))
        with numpyro.plate("birds", 4):
            headings = sample("headings", dist.VonMises(0.0, 1e-6))
        sample("bearings", dist.VonMises(headings, concentration), obs=bearings)

    result = run(model)
    assert_mean(np.sin(result.draws["headings"] - centres) > 0, 0.5, 0.06)
    starts = jax.vmap(jm.from_numpyro(model)[1])(jax.random.split(key(), 200))["headings"]
    assert stats.kstest(starts.ravel(), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-4


def test_a_full_turn_whose_ends_differ_keeps_them():
    def model():
        x = sample("x", dist.Uniform(0, 2 * np.pi))
        numpyro.factor("slope", jnp.log(x))

    assert jm.from_numpyro(model)[2]["x"].turn == 0
    assert_mean(run(model).draws["x"], 4 * np.pi / 3, 0.2)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_the_search_for_a_start_ends_early_if_the_data_are_to_blame(bad):
    evaluations = []

    def model(doses):
        slope = sample("slope", dist.Normal())
        jax.debug.callback(lambda: evaluations.append(1))
        sample("y", dist.Normal(slope * doses), obs=np.ones(3))

    logdensity, init, _ = jm.from_numpyro(model, np.array([1.0, bad, 2.0]))
    start = jax.block_until_ready(init(key()))
    jax.effects_barrier()
    assert 0 < len(evaluations) < 50 and not np.isfinite(logdensity(start))


@pytest.mark.parametrize(
    "prior",
    [
        dist.TruncatedNormal(1, 2, low=0, high=1e10),
        dist.TruncatedNormal(1, 2, low=-1e10, high=1e10),
        dist.TruncatedNormal(1, 2, low=-1e8),
    ],
    ids=["above", "both ways", "below"],
)
def test_a_huge_bound_is_no_place_to_start(prior):
    times = np.linspace(0, 2, 9)

    def model():
        sample("y", dist.Normal(jnp.exp(-sample("rate", prior) * times), 0.1), obs=np.exp(-times))

    logdensity, init, support = jm.from_numpyro(model)
    assert (abs(jax.vmap(init)(jax.random.split(key(), 50))["rate"]) < 10).all()
    grid = np.linspace(0.3, 3, 1000)
    weights = jax.nn.softmax(jax.vmap(logdensity)({"rate": grid}))
    result = jm.sample(key(), logdensity, init, support=support)
    assert_mean(result.draws["rate"], weights @ grid, 0.02)
