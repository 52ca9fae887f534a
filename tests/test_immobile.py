"""Entries that never change: not `ok` unless something shows that they are certain."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from tests.checks import STANDARD_ERRORS, assert_mean, doubtful, key

BIT = jm.integer(0, 1)
TWO_OF_FIVE = np.array([1, 1, 0, 0, 0])


def problems(result):
    assert not result.ok
    return " ".join(result.problems)


def require(condition):
    return jnp.where(condition, 0.0, -np.inf)


def two_of_five(z):
    return require(z.sum() == 2)


def swap(key, z):
    pair = jax.random.choice(key, len(z), (2,), replace=False)
    return z.at[pair].set(z[pair[::-1]])


@pytest.mark.quick
def test_bits_with_a_fixed_sum_are_not_ok_one_at_a_time_until_the_advice_is_taken():
    stuck = doubtful(key(), two_of_five, TWO_OF_FIVE, jm.Enumerate(), support=BIT)
    assert "every change to it alone is impossible" in problems(stuck)
    moved = jm.sample(key(), two_of_five, TWO_OF_FIVE, jm.Metropolis(propose=swap), support=BIT)
    assert_mean(moved.draws, 0.4, 0.1)


def test_the_verdict_on_a_fixed_sum_holds_under_jit_with_keep_and_beside_moving_entries():
    def logdensity(p):
        return two_of_five(p["z"][:5]) + stats.norm.logpdf(p["x"], p["z"][0])

    init = {"z": np.append(TWO_OF_FIVE, [0, 0]), "x": 0.0}

    def sample(key):
        sampler = jm.Gibbs({"z": jm.Enumerate(), "x": jm.HMC()})
        return doubtful(key, logdensity, init, sampler, support={"z": BIT}, keep=lambda p: p["x"])

    assert "alone is impossible" in problems(jax.jit(sample)(key()))


def test_counts_with_a_fixed_sum_are_named_as_that():
    def logdensity(n):
        return stats.poisson.logpmf(n, np.array([2.0, 8, 20])).sum() + require(n.sum() == 30)

    sampler = jm.Gibbs(jm.Cycle(jm.Metropolis(), times=4))
    text = problems(doubtful(key(), logdensity, np.full(3, 10), sampler, support=jm.integer(0)))
    assert "alone is impossible" in text and "smaller" not in text


@pytest.mark.parametrize(
    "logdensity",
    [
        lambda z: -50.0 * (z.sum() - 2) ** 2,
        lambda z: -50.0 * (abs(jnp.diff(z)) != np.array([0, 1, 0, 0])).sum(),
    ],
    ids=["a sum", "a chain of ties"],
)
def test_a_constraint_made_of_penalties_is_not_ok(logdensity):
    result = doubtful(key(), logdensity, TWO_OF_FIVE, jm.Enumerate(), support=BIT)
    assert "once other entries change with it" in problems(result)


def margins(z, total):
    return jnp.append(z.sum(0), z.sum(1)) - total


WEIGHTS = np.array([1, 1, 1, 2, 2, 2])
ONE_OF_EACH = np.array([1, 0, 0, 1, 0, 0])
BEYOND_PAIRS = {
    # Every entry moves and the chains agree, but three light entries are never chosen together.
    "weights": (lambda z: require(WEIGHTS @ z == 3), ONE_OF_EACH, BIT),
    "margins": (lambda z: require(~margins(z, 3).any()), np.ones((3, 3), int), jm.integer(0)),
    "weights, by a penalty": (lambda z: -500 * (0.3 * WEIGHTS @ z - 0.9) ** 2, ONE_OF_EACH, BIT),
    "margins, by a penalty": (
        lambda z: -50.0 * (margins(z, 1) ** 2).sum(),
        np.eye(4, dtype=int),
        BIT,
    ),
    "weights, with slack": (
        lambda z: require(abs(np.append(5 * WEIGHTS, 1) @ z - 15) <= 1),
        np.append(ONE_OF_EACH, 0),
        BIT,
    ),
    "uneven values": (lambda z: require(z.sum() == 3), [3, 0, 0], jm.discrete([0, 1, 3])),
    "two totals": (lambda z: require((z.sum() == 2) | (z.sum() == 6)), ONE_OF_EACH, BIT),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "weights")) for name in BEYOND_PAIRS],
)
def test_a_constraint_that_pairs_cannot_cover_is_not_ok(name):
    logdensity, init, support = BEYOND_PAIRS[name]
    result = doubtful(key(), logdensity, init, support=support)
    assert "may not reach every state" in problems(result)


@pytest.mark.slow
def test_a_second_constraint_is_not_ok_though_pairs_move_the_other_entries():
    def logdensity(z):
        return require((z.sum() == 3) & (z[0] == z[1]) & (z[1] == z[2]))

    result = doubtful(key(), logdensity, [0, 0, 0, 1, 1, 1, 0], support=BIT)
    assert "alone is impossible" in problems(result)


@pytest.mark.slow
def test_spike_and_slab_with_a_fixed_number_included_is_not_ok():
    def logdensity(p):
        slab = stats.norm.logpdf(p["b"], 0, jnp.where(p["z"][0], 1, 1e-4)).sum()
        return require((p["z"].sum(1) == 1).all()) + slab

    result = doubtful(key(), logdensity, {"z": np.eye(3, dtype=bool)[:2], "b": [0.5, 0, 0]})
    assert "once other entries change with it" in problems(result)


@pytest.mark.parametrize("size, spike", [(1, 1e-4), (4, 1e-3)])
def test_spike_and_slab_is_right_or_not_ok(size, spike):
    def logdensity(p):
        return stats.norm.logpdf(p["b"], 0, jnp.where(p["z"], 1, spike)).sum()

    for seed in range(20):
        init = {"z": seed % 2 == 1, "b": np.full(size, seed % 2 * 0.7)}
        result = doubtful(key(seed), logdensity, init)
        assert not result.ok or abs(result.mean["z"] - 0.5) < 0.1


def test_an_effect_that_the_data_leave_no_doubt_about_is_ok():
    def logdensity(p):
        prior = stats.norm.logpdf(p["b"], 0, jnp.where(p["z"], 1, 1e-4))
        return prior + stats.norm.logpdf(1.5, p["b"], 0.1)

    assert jm.sample(key(), logdensity, {"z": True, "b": 1.0}).mean["z"] == 1


@pytest.mark.parametrize("gap, size", [(4, 300), (7, 30), (30, 30)])
@pytest.mark.slow
def test_labels_of_separate_clusters_are_certain(gap, size):
    y = np.random.default_rng(0).normal(size=size) + gap * (np.arange(size) % 3 == 0)

    def logdensity(p):
        prior = stats.norm.logpdf(p["mean"], 0, 30).sum() + stats.expon.logpdf(p["sd"])
        return prior + stats.norm.logpdf(y, p["mean"][p["z"]], p["sd"]).sum()

    init = {"mean": [0.0, gap], "sd": 1.0, "z": (y > gap / 2).astype(int)}
    support = {"mean": jm.ordered, "sd": jm.positive, "z": BIT}
    for seed in range(5):
        assert jm.sample(key(seed), logdensity, init, support=support).ok


def test_states_that_the_data_force_are_certain_even_at_one_remove():
    # Animals seen at a later visit were alive at all earlier ones, whether seen then or not.
    seen = np.array([[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1], [0, 1, 0, 0]] * 3)

    def logdensity(p):
        alive = p["alive"]
        before = jnp.pad(alive[:, :-1], ((0, 0), (1, 0)), constant_values=1)
        survival = stats.bernoulli.logpmf(alive, before * p["survival"])
        return (survival + stats.bernoulli.logpmf(seen, alive * 0.4)).sum()

    init = {"alive": np.ones(seen.shape, int), "survival": 0.5}
    support = {"alive": BIT, "survival": jm.interval(0, 1)}
    result = jm.sample(key(), logdensity, init, support=support, thin=2)
    assert (result.mean["alive"][2] == 1).all() and 0 < result.mean["alive"][1, 1] < 1


def test_a_bit_that_is_tied_to_the_sign_of_a_real_number_is_not_certain():
    def logdensity(p):
        return stats.norm.logpdf(p["x"], 0.5) + require(p["z"] == (p["x"] > 0))

    assert "alone is impossible" in problems(doubtful(key(), logdensity, {"z": True, "x": 1.0}))


def test_a_rare_entry_is_ok_under_a_sampler_that_is_seen_to_move_pairs():
    def logdensity(z):
        return two_of_five(z) - 30.0 * z[4]

    result = jm.sample(
        key(), logdensity, TWO_OF_FIVE, jm.Metropolis(propose=swap), support=BIT, thin=4
    )
    assert result.mean[4] == 0


def test_an_entry_that_the_sampler_never_proposes_to_change_is_not_ok():
    sampler = jm.Metropolis(propose=lambda key, z: z.at[0].set(jax.random.bernoulli(key)))
    result = doubtful(key(), lambda z: 0.3 * z.sum(), np.zeros(2, bool), sampler)
    assert "x[1] hardly ever changed, though the density" in problems(result)


def test_with_no_density_a_leaf_that_never_changes_is_not_ok():
    sampler = jm.Conditional(lambda key, p: {"x": jax.random.normal(key), "k": p["k"]})
    assert "k never changed" in problems(doubtful(key(), None, {"x": 0.0, "k": 3}, sampler))


def test_padding_raises_no_alarm_unless_something_reads_it():
    sampler = jm.Metropolis(propose=lambda key, x: x.at[0].add(2 * jax.random.normal(key)))

    def sample(logdensity, keep):
        return doubtful(key(), logdensity, np.array([0.0, 5, 5]), sampler, keep=keep, thin=4)

    def first(x):
        return stats.norm.logpdf(x[0], 2)

    assert sample(first, lambda x: x[0]).ok
    assert "x[1] never moved" in problems(sample(first, lambda x: x[0] + x[2]))
    assert "x[1] never moved" in problems(sample(lambda x: first(x - x[1]), lambda x: x[0]))


def test_an_angle_across_the_seam_is_not_ok_until_the_interval_is_moved():
    def sample(seed, heading, centre):
        def logdensity(x):
            return 50 * jnp.cos(x - np.array([heading]))[0]

        support = jm.interval(centre - np.pi, centre + np.pi)
        return doubtful(key(seed), logdensity, 3.0, support=support)

    texts = [problems(sample(seed, 3.05, 0)) for seed in range(20)]
    assert any("density is as high at the other" in text for text in texts)
    assert sample(0, 3.05, 3).ok and sample(0, 2.0, 0).ok


def test_a_probability_near_zero_is_ok():
    assert jm.sample(
        key(), lambda p: stats.beta.logpdf(p, 0.5, 40), 0.5, support=jm.interval(0, 1)
    ).ok


def test_stages_that_must_follow_in_a_cycle_are_right_or_not_ok():
    moves = np.array([[0.9, 0.1, 0], [0, 0.8, 0.2], [0.15, 0, 0.85]])
    for seed in range(150):
        rng = np.random.default_rng(seed)
        y = np.cumsum(rng.random(8) < 0.5) % 3 + rng.normal(0, 0.4, 8)
        likelihoods = np.exp(-((y[:, None] - np.arange(3)) ** 2) / 0.32)
        forward, backward = [np.eye(3)[0]], [np.ones(3)]
        for early, late in zip(likelihoods, likelihoods[::-1], strict=True):
            forward.append(forward[-1] @ moves * early)
            backward.insert(0, moves @ (late * backward[0]))
        laws = np.multiply(forward, backward)[1:]

        def logdensity(z, y=y):
            return (jnp.log(moves)[jnp.append(0, z[:-1]), z] + stats.norm.logpdf(y, z, 0.4)).sum()

        result = doubtful(key(seed), logdensity, np.zeros(8, int), support=jm.integer(0, 2))
        error = abs(result.mean - laws @ np.arange(3) / laws.sum(1))
        assert not result.ok or (error < 0.05 + STANDARD_ERRORS * np.nan_to_num(result.mcse)).all()
