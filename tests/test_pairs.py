"""Entries that a sum ties together: the default call moves them in pairs, and no others."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats

import jmcmc as jm
from jmcmc.core import random
from jmcmc.run.setup import prepare
from jmcmc.samplers import pairs
from tests.checks import assert_mean, assert_trees_equal, key
from tests.contract_cases import CASES
from tests.test_immobile import BIT, TWO_OF_FIVE, require, two_of_five

COUNT = jm.integer(0)
RATES = np.array([2.0, 8, 20])
SCALES = np.geomspace(0.1, 1000, 40)
LOGITS = np.random.default_rng(0).normal(size=(12, 4))
GROUPS = np.arange(24) % 6


def counts(total):
    return lambda n: stats.poisson.logpmf(n, RATES * total / 30).sum() + require(n.sum() == total)


# Each has a log-density, a start, a support and the exact mean.
MODELS = {
    "bits": (two_of_five, TWO_OF_FIVE, BIT, 0.4),
    "counts": (counts(30), np.full(3, 10), COUNT, RATES),
    "booleans": (lambda z: jnp.log(z.sum() == 2), TWO_OF_FIVE == 1, None, 0.4),
    "a penalty": (lambda z: -50.0 * (z.sum() - 2) ** 2, np.zeros(5, int), BIT, 0.4),
    "a large total": (counts(9000), [9000, 0, 0], COUNT, 300 * RATES),
    "unlike scales": (
        lambda n: stats.poisson.logpmf(n, SCALES).sum() + require(n.sum() == 10**4),
        np.full(40, 250),
        COUNT,
        10**4 * SCALES / SCALES.sum(),
    ),
    "a remainder": (lambda z: require(10 - z[0] - z[1] == 0), [4, 6], jm.integer(0, 20), 5),
    "a flat penalty": (lambda n: -50.0 * (n.sum() - 10**4) ** 2, [10**4, 0, 0, 0], COUNT, 2500),
    "no bounds": (lambda z: require(z.sum() == 8) - z @ z / 50, [8, 0], jm.integer(-np.inf), 4),
    "listed values": (lambda z: require(sum(z) == 1), [1, 0, 0, 0], jm.discrete([0, 1, -1]), 0.25),
    "few of many": (lambda z: require(z.sum() == 2), np.arange(100) < 2, None, 0.02),
    "one-hot rows": (
        lambda z: (z * LOGITS).sum() + require((z.sum(1) == 1).all()),
        np.eye(4, dtype=np.uint8)[[0] * 12],
        BIT,
        np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True),
    ),
    "groups": (
        lambda z: require((jax.ops.segment_sum(z, GROUPS, 6) == 1).all()),
        1.0 * (np.arange(24) < 6),
        BIT,
        0.25,
    ),
    "labels": (
        lambda z: require((jnp.bincount(z, length=3) == np.array([3, 2, 1])).all()),
        [0, 0, 0, 1, 1, 2],
        jm.integer(0, 2),
        2 / 3,
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "counts")) for n in MODELS],
)
def test_a_fixed_sum_is_right_and_ok_by_default(name):
    logdensity, init, support, mean = MODELS[name]
    result = jm.sample(key(), logdensity, init, support=support)
    assert result.ok
    assert_mean(result.draws, mean, 0.2 * result.sd)


@pytest.mark.slow
def test_a_sum_may_span_leaves_beside_continuous_ones():
    def logdensity(p):
        return require(p[2].sum() + p[10] == 6) + stats.norm.logpdf(p[0], p[10])

    init = {0: 0.0, 2: np.array([6, 0]), 10: 0}
    result = jm.sample(key(), logdensity, init, support={2: COUNT, 10: jm.integer(0, 6)}, thin=3)
    assert result.ok
    for draws in result.draws.values():
        assert_mean(draws, 2, 0.4)


@pytest.mark.slow
def test_entries_that_a_fixed_sum_leaves_certain_or_rare_are_ok():
    def logdensity(z):
        return require((z.sum(1) == np.array([0, 2])).all()) - 30.0 * z[1, 4]

    result = jm.sample(key(), logdensity, np.stack([0 * TWO_OF_FIVE, TWO_OF_FIVE]), support=BIT)
    assert result.ok and not result.mean[0].any() and result.mean[1, 4] == 0


@pytest.mark.slow
def test_the_weights_and_the_total_may_be_traced_and_batched():
    @jax.jit
    @jax.vmap
    def sample(weights):
        def logdensity(z):
            return require(weights @ z == weights @ TWO_OF_FIVE)

        return jm.sample(key(), logdensity, TWO_OF_FIVE, support=BIT, keep=lambda z: z[0])

    result = sample(np.array([[1, 1, 1, 1, 1], [1, 1, 1, 2, 2]]))
    np.testing.assert_array_equal(result.ok, [True, False])
    assert_mean(result.draws[0], 0.4, 0.1)


@pytest.mark.slow
def test_a_run_on_the_scan_engine_is_carried_on_after_pickling():
    first = jm.sample(key(), counts(30), np.full(3, 10), support=COUNT, engine="scan")
    second = jm.sample(key(1), counts(30), pickle.loads(pickle.dumps(first)), engine="scan")
    assert_trees_equal(first.kernel.sampler, second.kernel.sampler)
    assert second.ok
    assert_mean(second.draws, RATES, 0.5)


Y, MEANS, PAIRWISE = np.linspace(-1, 1, 12), jnp.arange(2.0), np.ones((12, 12))


@pytest.mark.parametrize(
    "logdensity",
    [
        lambda z, x: stats.norm.logpdf(Y, x * MEANS[z]).sum(),
        lambda z, x: stats.norm.logpdf(Y[1:], jax.nn.one_hot(z[1:], 2) @ MEANS).sum(),
        lambda z, x: jnp.where(x > 0, x * (z[1:] == z[:-1]).sum(), -np.inf),
        lambda z, x: z @ PAIRWISE @ z + ((z[1:] + z[:-1]) ** 2).sum(),
        lambda z, x: stats.norm.logpdf(Y[:3], PAIRWISE[:3] @ (z * x)).sum(),
        lambda z, x: special.gammaln(jnp.bincount(z, length=2) + x).sum(),
    ],
    ids=["a mixture", "one_hot", "a lattice", "couplings", "inclusion", "collapsed"],
)
def test_other_models_do_not_move_pairs(logdensity):
    init = np.zeros(12, int), 1.0
    setup = prepare(key(), lambda p: logdensity(*p), init, None, (BIT, None), None, None, "auto")
    assert isinstance(setup.start.kernel.sampler.samplers[0], jm.Enumerate)


@pytest.mark.slow
def test_the_invariance_check_catches_a_bracket_that_is_not_placed_at_random(monkeypatch):
    def below(key, limit, stream=0, real=random.below):
        return real(key, limit, stream=stream) // (
            3 if isinstance(stream, int) and stream == 2 else 1
        )

    class Lopsided(pairs.Pairs):
        """A class of its own, which shares no compiled program with the right one."""

    model, right, _ = CASES["Pairs"]
    monkeypatch.setattr(pairs.random, "below", below)
    kernel = jm.kernel(model.logdensity, Lopsided(right.groups, right.jumps), model.support)
    with pytest.raises(AssertionError, match="invariant"):
        jm.testing.check_invariance(key(), kernel, model.exact)
