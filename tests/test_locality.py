"""`Enumerate` takes entries together only where that is right. Brute force is the judge."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy import signal, stats
from jax.scipy.linalg import solve_triangular
from scipy import special

import jmcmc as jm
from jmcmc.samplers import locality
from jmcmc.samplers.locality import Locality
from jmcmc.tracing.scans import stable_scan
from tests.checks import assert_mean, assert_moments, doubtful, key

SIZE = 64
rng = np.random.default_rng(0)
Y = rng.normal(size=SIZE).astype(np.float32)
TABLE = jnp.asarray(rng.normal(size=(3, 3)), np.float32)
MEANS = jnp.array([-1.0, 0.5, 2.0])
GROUPS = jnp.asarray(rng.integers(SIZE, size=150))
EDGES = np.array([*rng.integers(SIZE, size=(70, 2)), (5, 5), (1, 2), (2, 1)])
HOLES = np.where(Y > 1, np.nan, Y)
LOADINGS = rng.normal(size=(4, 5)).astype(np.float32)


def image(z):
    return z.reshape(8, 8)


def torus(z):
    x = image(z)
    return 0.3 * (x * jnp.roll(x, 1, 0) + x * jnp.roll(x, -1, 1)).sum(0).sum()


def masked(z):
    terms = HOLES * z - z**2 / HOLES + stats.norm.logpdf(HOLES, MEANS[z])
    return jnp.where(np.isnan(HOLES), 0, terms).sum()


def multivariate(z):
    points, covariances = np.outer(Y, MEANS), jnp.eye(3) * (1 + MEANS[:, None, None] ** 2) + 0.5
    shared = stats.multivariate_normal.logpdf(points, TABLE[z], covariances[0])
    return (shared + stats.multivariate_normal.logpdf(points, TABLE[z], covariances[z])).sum() / 9


def picked(z):
    rows = jax.nn.log_softmax(Y[:, None] * MEANS)
    return rows[jnp.arange(SIZE), z].sum() + jnp.take_along_axis(rows, z[:, None], 1).mean()


# A log-density, and the rounds that it needs, or `None` if data decides that.
LOCAL = {
    "labels": (lambda z: stats.norm.logpdf(Y, MEANS[z], jnp.exp(MEANS)[z]).sum(), 1),
    "in three dimensions": (multivariate, 1),
    "one-hot": (lambda z: (jax.nn.one_hot(z, 3) @ MEANS) @ Y - jnp.dot(Y - z, Y - z) / 9, 1),
    "picked from rows": (picked, 1),
    "missing data": (masked, 1),
    "groups": (
        lambda z: stats.norm.logpdf(jnp.asarray(Y)[GROUPS], MEANS[z[GROUPS]], 1 + z[GROUPS]).sum(),
        1,
    ),
    "counts": (lambda z: jax.ops.segment_sum(Y * z, GROUPS[:SIZE] % 3, 3) @ MEANS, 1),
    "flat": (lambda z: jnp.float32(0), 1),
    "chain": (lambda z: MEANS[z[0]] + TABLE[z[:-1], z[1:]].sum(), 2),
    "inner product": (lambda z: 0.2 * z[1:] @ z[:-1] + z[::2] @ Y[1::2], 2),
    "Potts": (
        lambda z: 0.7 * (image(z)[1:] == image(z)[:-1]).sum() - abs(jnp.diff(image(z))).sum(),
        2,
    ),
    "torus": (torus, 2),
    "vmapped": (lambda z: jax.vmap(lambda r: TABLE[r[:-1], r[1:]].sum())(image(z).T) @ Y[:8], 2),
    "features": (lambda z: jax.nn.softplus(z.reshape(16, 4) @ LOADINGS).sum(), 4),
    "blur": (lambda z: jnp.sin(signal.convolve2d(image(z), TABLE[:2, :2], "same")).sum(), 4),
    "edge list": (lambda z: TABLE[z[EDGES[:, 0]], z[EDGES[:, 1]]].sum() + z @ Y, None),
    "edge pairs": (lambda z: jnp.cos(z[EDGES] @ MEANS[:2]).sum(), None),
}
ENTANGLED = {
    "a total": lambda z: -((z.sum() - 50.0) ** 2),
    "a regression": lambda z: -((np.outer(Y, Y[::-1]) @ z - Y) ** 2).sum(),
    "all pairs": lambda z: (np.outer(Y, Y) * (z[:, None] == z)).sum(),
    "counts": lambda z: jax.scipy.special.gammaln(1.0 + jnp.bincount(z, length=3)).sum(),
    "a constraint": lambda z: jnp.where((z > 0).any(), z @ Y, -np.inf),
    "a product of sums": lambda z: (z[:32] @ Y[:32]) * (z[32:] @ Y[32:]),
    "a ratio": lambda z: 1 / (1.0 + z.sum()),
    "rounding": lambda z: (z @ Y).astype(int) * 1.0,
    "whole division": lambda z: z.sum() // 7 * 1.0,
    "wrapping": lambda z: (z * 100).astype(np.int8).sum(dtype=np.int8) * 1.0,
    "pointers": lambda z: z[z + jnp.arange(SIZE) // 2] @ Y,
    "a running sum": lambda z: jnp.sin(z.cumsum()).sum(),
    "a solve": lambda z: (solve_triangular(np.tri(SIZE), z * 1.0, lower=True) ** 2).sum(),
    "a sort": lambda z: jnp.sort(z) @ Y,
    "a scan": lambda z: jax.lax.scan(lambda h, x: (jnp.tanh(h + x), h), 0.0, z)[1].sum(),
}


@stable_scan()
def assert_conditionals(logdensity):
    """In each round, changing all chosen entries must show what changing each alone would do."""

    @jax.jit
    def compare(old, new):
        def update(chosen, shares, carry):
            gain = shares(jnp.where(chosen, new, old)) - shares(old)
            return carry[0] + chosen, carry[1] + jnp.where(chosen, gain, 0)

        found = Locality.of(logdensity, old).sweep(update, (jnp.zeros(SIZE), jnp.zeros(SIZE)))
        alone = jax.vmap(logdensity)(jnp.where(jnp.eye(SIZE, dtype=bool), new, old))
        return *found, alone - logdensity(old)

    numbers = np.random.default_rng(1)
    for _ in range(5):
        old = numbers.integers(3, size=SIZE)
        turns, gains, expected = compare(old, (old + numbers.integers(1, 3, SIZE)) % 3)
        assert (turns == 1).all()
        np.testing.assert_allclose(gains, expected, atol=2e-3, equal_nan=False)


def structure_of(logdensity):
    found = Locality.of(logdensity, np.zeros(SIZE, np.int32))
    return found and found.structure


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.quick] * (name in ("labels", "torus", "edge list")))
        for name in LOCAL
    ],
)
def test_usual_models_are_found_local_and_get_their_exact_conditionals(name):
    logdensity, rounds = LOCAL[name]
    structure = structure_of(logdensity)
    assert structure.colours is None if rounds is None else structure.rounds == rounds
    assert_conditionals(logdensity)


@pytest.mark.parametrize("name", ENTANGLED)
def test_entries_that_all_interact_take_turns(name):
    assert structure_of(ENTANGLED[name]) is None


STAGES = [
    jnp.sin,
    lambda x: x[::-1],
    lambda x: x * jnp.roll(x, 3),
    lambda x: image(x).T.ravel(),
    lambda x: x + x[GROUPS[:SIZE]],
    lambda x: x.at[GROUPS[:SIZE] * 2 - 3].get(mode="fill", fill_value=0.5),
    lambda x: jnp.where(Y > 0, x, jnp.pad(x[1:], (0, 1))),
    lambda x: jnp.repeat(x.reshape(-1, 2).max(1), 2),
    lambda x: jnp.stack(jnp.split(x, 2), 1).ravel() / (2 + jnp.cos(Y)),
    lambda x: x.reshape(-1, 2).cumsum(1).ravel(),
    lambda x: jnp.einsum("abc,cd->bad", x.reshape(4, 8, 2), TABLE[:2, :2]).ravel(),
    lambda x: jnp.einsum("abc,ac->ba", x.reshape(16, 2, 2), x[:32].reshape(16, 2)).repeat(2),
    lambda x: jax.lax.dynamic_update_slice(x, x[:9], (GROUPS[0],)),
    lambda x: x.at[5].set(x[40]),
    lambda x: x - x.mean(),
]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(STAGES), min_size=2, max_size=4), st.booleans())
def test_a_random_program_is_refused_or_gets_its_exact_conditionals(stages, bent):
    def logdensity(z):
        x = MEANS[z] / 2
        for stage in stages:
            x = stage(x)
        return (jnp.tanh(x) if bent else x) @ Y

    if structure_of(logdensity):
        assert_conditionals(logdensity)


def spins_on(edges):
    def logdensity(x):
        return 0.6 * (x[edges[:, 0]] * x[edges[:, 1]]).sum() + x @ jnp.tile(Y[:4], 8)

    return logdensity


def test_each_data_set_gets_its_own_graph_even_under_vmap():
    # Eight copies of a graph of four sites.
    graphs = np.array([[(0, 1), (1, 2), (2, 0)], [(0, 3), (3, 1), (2, 2)]])
    edges = (graphs[:, None] + 4 * np.arange(8)[:, None, None]).reshape(2, -1, 2)
    init, support = np.ones(32, np.int32), jm.discrete([-1, 1])
    assert Locality.of(spins_on(edges[0]), init).structure.colours is None

    def sample(own):
        return jm.sample(key(), spins_on(own), init, support=support, warmup=0).draws

    states = np.array(list(itertools.product([-1, 1], repeat=4)))
    for draws, graph in zip(jax.jit(jax.vmap(sample))(edges), graphs, strict=True):
        chances = special.softmax(0.6 * states[:, graph].prod(-1).sum(-1) + states @ Y[:4])
        copies = np.asarray(draws)[:, 50:].reshape(4, -1, 8, 4)
        assert_mean(copies.mean(2), chances @ states, 0.06)
        assert_mean(
            (copies[..., 0] * copies[..., 1]).mean(2), chances @ states[:, :2].prod(1), 0.04
        )


HIGH = np.array([2, 2, 1, 2, 2, 0, 2, 2])
PATHS = np.array(list(itertools.product(*map(range, HIGH + 1))), np.int32)


def path_logdensity(z):
    """No step may go from 2 to 0."""
    return TABLE.at[2, 0].set(-np.inf)[z[:-1], z[1:]].sum() + Y[:8] @ z


def check_paths(logdensity):
    logits = jax.vmap(logdensity)(PATHS)
    kernel = jm.kernel(logdensity, jm.Enumerate(), jm.integer(0, HIGH))
    chances = special.softmax(np.asarray(logits))
    jm.testing.check_invariance(key(), kernel, lambda k: jax.random.choice(k, PATHS, p=chances))


def test_forbidden_neighbours_and_bounds_that_differ_by_entry():
    assert Locality.of(path_logdensity, PATHS[0]).structure.rounds == 2
    check_paths(path_logdensity)


@pytest.mark.quick
def test_a_long_hidden_chain_matches_the_forward_backward_algorithm():
    seen = np.exp(np.random.default_rng(2).normal(size=(300, 3)) / 2).astype(np.float32)
    steps = np.exp(np.asarray(TABLE, float))

    def logdensity(z):
        return TABLE[z[:-1], z[1:]].sum() + jnp.log(seen)[jnp.arange(300), z].sum()

    forward, backward = seen.astype(float), np.ones(seen.shape)
    for t in range(1, 300):
        forward[t] *= forward[t - 1] @ steps / forward[t - 1].sum()
        backward[-t - 1] = steps @ (seen[-t] * backward[-t]) / backward[-t].sum()
    expected = forward * backward @ np.arange(3) / (forward * backward).sum(1)
    result = jm.sample(key(), logdensity, np.zeros(300, int), support=jm.integer(0, 2), thin=3)
    assert_mean(result.draws, expected, 0.12)


def test_a_planted_wrong_colouring_is_caught(monkeypatch):
    monkeypatch.setattr(locality, "colour", lambda size, _: np.arange(size) // 4)
    monkeypatch.setattr(locality, "_structure", locality._structure.__wrapped__)
    with pytest.raises(AssertionError, match="not leave its target invariant"):
        check_paths(lambda z: TABLE[z[:-1], z[1:]].sum())


@pytest.mark.slow
def test_tempered_rungs_and_gibbs_blocks_stay_local():
    def logdensity(p):  # The labels sum out, and leave m ~ N(0.5, 1).
        return (
            stats.norm.logpdf(p["m"], 0.5)
            + (p["z"] * p["m"] - jnp.logaddexp(p["m"], -p["m"])).sum()
        )

    sampler = jm.Tempered(jm.Gibbs({"m": jm.Metropolis(), "z": jm.Enumerate()}), 8, scans=2)
    init, support = {"m": 1.0, "z": np.ones(16, int)}, {"z": jm.discrete([-1, 1])}
    result = jm.sample(key(), logdensity, init, sampler, support=support, draws=4000, engine="scan")
    assert_mean(result.draws["m"], 0.5, 0.15)
    labels = result.kernel.sampler.samplers[0]
    assert labels.cost(result.kernel.target, jax.tree.map(np.asarray, init), 1).evaluations == 1 + 2


def test_a_nan_weight_is_an_error():
    levels = jnp.array([0.0, 1.0, np.nan])
    with pytest.raises(jm.SamplingError, match="NaN"):
        doubtful(key(), lambda z: levels[z] @ Y, np.zeros(SIZE, int), support=jm.integer(0, 2))


def test_latent_counts_of_very_different_sizes_walk_together():
    rates = np.geomspace(0.5, 5000, 40).astype(np.float32)
    seen = rng.binomial(rng.poisson(rates), 0.4)

    def logdensity(n):  # The counts that were not seen are Poisson too.
        return (stats.poisson.logpmf(n, rates) + stats.binom.logpmf(seen, n, 0.4)).sum()

    result = jm.sample(key(), logdensity, seen, support=jm.integer(seen), draws=2000)
    assert result.ok and "independent entries together" in result.summary()
    assert_moments(result.draws, seen + 0.6 * rates, np.sqrt(0.6 * rates), within=0.25)
