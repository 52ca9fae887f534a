import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from jmcmc.core import random
from tests.checks import key

pytestmark = pytest.mark.quick
SIZE = (400_000,)


def test_twenty_rounds_are_jaxs_threefry():
    words, counters = np.array([7, 2**32 - 3], np.uint32), np.arange(6, dtype=np.uint32) * 99991
    ours = random.threefry(jnp.asarray(words), (counters[:3], counters[3:]), rounds=20)
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(words, counters))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "draw, law",
    [(random.normal, "norm"), (random.uniform, "uniform"), (random.exponential, "expon")],
)
def test_distributions(draw, law, dtype):
    with jax.enable_x64(True):
        values = jax.jit(draw, static_argnums=(1, 2))(key(), SIZE, dtype)
    assert values.dtype == dtype
    assert stats.kstest(np.asarray(values, float), law).pvalue > 1e-4
    beyond = (np.asarray(values) > getattr(stats, law).isf(1e-3)).sum()
    assert stats.binomtest(int(beyond), SIZE[0], 1e-3).pvalue > 1e-4


def test_the_high_word_of_a_product():
    a, b = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint64)
    a[0] = b[0] = 2**32 - 1
    words = jnp.asarray(a.astype(np.uint32)), jnp.asarray(b.astype(np.uint32))
    np.testing.assert_array_equal(random.high_word(*words), a * b >> 32)


def test_integers_and_categories():
    counts = np.bincount(random.below(key(), 7, SIZE))
    assert len(counts) == 7 and stats.chisquare(counts).pvalue > 1e-4
    weights = np.array([0.1, 0.0, 0.6, 0.3])
    keys = jax.random.split(key(), 50_000)
    counts = np.bincount(jax.vmap(lambda k: random.categorical(k, jnp.log(weights) - 1e4))(keys))
    assert counts[1] == 0
    assert stats.chisquare(counts[weights > 0], 50_000 * weights[weights > 0]).pvalue > 1e-4


def test_uses_of_one_key_and_neighbouring_steps_and_chains_are_uncorrelated():
    def draws(count):
        keys = (
            random.fold(key(), count, 0),
            random.fold(key(), count + 10**6),
            random.fold(key(), count, 1),
        )
        uses = random.normal, random.uniform, random.exponential
        return jnp.stack([use(k) for k in keys for use in uses])

    values = np.asarray(jax.jit(jax.vmap(draws))(jnp.arange(100_000)))
    correlations = np.corrcoef(np.hstack([values[1:], values[:-1]]).T) - np.eye(18)
    assert abs(correlations).max() < 4.5 / np.sqrt(len(values))


def test_legacy_and_other_keys():
    assert random.normal(random.as_key(jax.random.PRNGKey(3))) == random.normal(key(3))
    assert np.isfinite(random.normal(jax.random.key(3, impl="rbg")))
