"""The reweighting and the jackknife, on draws made here."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from scipy import stats

import jmcmc as jm
from jmcmc.core.target import bind_target
from jmcmc.gradients import reweight
from jmcmc.gradients.batches import batch_size, sum_groups
from jmcmc.gradients.jackknife import group_edges
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import stage
from tests.gradients.targets import ONE, gamma_density


def gamma_mean(rate, draws):
    target = bind_target(gamma_density(rate), jm.positive, ONE)
    return reweight.average(target, stage(lambda x: x, ONE), draws, False)


def slopes(draws):
    """The jackknife of the mean's derivative, for each run along the first axis."""

    def slope(draws):
        jackknife, tangent = jax.jvp(lambda rate: gamma_mean(rate, draws), (ONE,), (ONE,))
        slope = tangent._replace(shares=jackknife.shares)
        return slope.whole, slope.value(), slope.stderr()

    return map(np.asarray, jax.jit(jax.vmap(slope))(draws.astype(np.float32)))


def test_the_jackknife_removes_the_bias_of_short_chains():
    draws = np.random.default_rng(0).gamma(3, size=(40_000, 8, 1))
    plain, corrected, _ = slopes(draws)
    error = corrected.std() / np.sqrt(len(draws))
    assert abs(corrected.mean() + 3) < 4 * error
    assert plain.mean() + 3 > 20 * error  # Without it, the slope is an eighth too small.


@pytest.mark.parametrize(("chains", "length"), [(4, 1000), (100, 40)])
def test_error_bars_cover_on_correlated_chains(chains, length):
    repeats, random = 1000, np.random.default_rng(1)
    draws = random.gamma(3, size=(repeats, chains, length))
    for step in range(1, length):
        draws[..., step] = np.where(
            random.random((repeats, chains)) < 0.4, draws[..., step - 1], draws[..., step]
        )
    _, slope, stderr = slopes(draws)
    width = stats.t.ppf(0.975, len(group_edges(chains, length)) - 2)
    assert abs((abs(slope + 3) < width * stderr).mean() - 0.95) < 3 * np.sqrt(0.05 * 0.95 / repeats)


@hypothesis.settings(derandomize=True, deadline=None)
@hypothesis.given(strategies.integers(1, 300), strategies.integers(2, 300))
def test_groups_cover_the_draws_and_respect_chains(chains, draws):
    edges = group_edges(chains, draws)
    assert edges[0] == 0 and edges[-1] == chains * draws and 3 <= len(edges) <= 65
    assert (np.diff(edges) > 0).all()
    assert (edges % draws == 0).all() or set(np.arange(chains) * draws) <= set(edges)


@pytest.mark.quick
@pytest.mark.parametrize("room", [1, 2, 7, 1000])
@stable_scan()
def test_batching_changes_no_sum(room):
    values, edges = np.arange(23, dtype=np.float32) ** 2, np.array([0, 5, 16, 23])

    def total(batch, counted, group):
        return (batch * counted).sum() + 0 * group

    sums = jax.jit(lambda x: sum_groups(total, x, edges, batch_size(1) // room))(values)
    np.testing.assert_array_equal(sums, np.add.reduceat(values, edges[:-1]))


def test_a_gradient_keeps_no_tape_over_draws(monkeypatch):
    rows, position = 100_000, jnp.zeros(8)

    def memory(draws):
        def loss(scale, data, draws):
            target = bind_target(lambda x: -jnp.tanh(data @ (scale * x)).sum(), jm.real, position)
            weigh = reweight.average.__wrapped__  # No cache, for the sake of the planted bug.
            return weigh(target, stage(jnp.sum, position), draws, False).value()

        shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(), (rows, 8), (4, draws, 8)]]
        program = jax.jit(jax.grad(loss)).lower(*shapes).compile()
        return program.memory_analysis().temp_size_in_bytes / (4 * rows)

    assert memory(100) < 50 and memory(10_000) < 50  # In arrays as long as the data.
    monkeypatch.setattr(jax, "checkpoint", lambda function, **_: function)
    assert memory(100) > 400


def test_statistics_without_ranks_match_those_of_the_mean():
    draws = np.random.default_rng(2).gamma(3, size=(4, 500, 2)).astype(np.float32)
    draws[:, :250, 1] += 1  # All the chains drift alike, which only splitting them shows.
    plain, ranked = (jm.diagnostics.statistics(draws, ranked=way) for way in (False, True))
    np.testing.assert_allclose(plain.mcse, ranked.mcse, rtol=1e-3)
    assert plain.rhat[0] < 1.01 < plain.rhat[1]
