"""Diagnostics agree with arviz-stats, on either backend, and hold up in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats as arviz
from hypothesis import given, settings
from hypothesis import strategies as st

from jmcmc import diagnostics
from jmcmc.diagnostics import backend, running, statistics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:jmcmc")

AXES = {"chain_axis": 0, "draw_axis": 1}
REFERENCE = {
    "rhat": lambda x: arviz.rhat(x, **AXES),
    "ess_bulk": lambda x: arviz.ess(x, method="bulk", **AXES),
    "ess_tail": lambda x: arviz.ess(x, method="tail", prob=(0.05, 0.95), **AXES),
    "ess_mean": lambda x: arviz.ess(x, method="mean", **AXES),
    "mcse": lambda x: arviz.mcse(x, **AXES),
}
SHARED = ("rhat", "ess_bulk", "ess_tail", "mcse")


def autoregression(correlation, shape, seed=0):
    """Stationary chains with unit variance, whose ESS is (1 - r) / (1 + r) a draw."""
    x = np.random.default_rng(seed).normal(size=shape)
    for t in range(1, shape[1]):
        x[:, t] = correlation * x[:, t - 1] + np.sqrt(1 - np.square(correlation)) * x[:, t]
    return x


def assorted(chains, draws, seed=0):
    """Independent, slow, antithetic, skewed, tied, binary and disagreeing quantities."""
    x = autoregression(np.array([0, 0.95, -0.7, 0.5, 0.6, 0.8, 0.3]), (chains, draws, 7), seed)
    x[..., 3] = np.exp(2 * x[..., 3])
    x[..., 4] = np.round(3 * x[..., 4])
    x[..., 5] = x[..., 5] > 0.3
    x[0, :, 6] *= 3
    return x


def assert_same(got, expected, rtol):
    for name, left, right in zip(got._fields, got, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=rtol, atol=rtol / 100, err_msg=name)


@pytest.mark.quick
@pytest.mark.parametrize("name", REFERENCE)
@pytest.mark.parametrize("shape", [(4, 500), (3, 101), (2, 20)])
def test_agrees_with_arviz(name, shape):
    x = assorted(*shape)
    # ArviZ's rounded median can split the tie between the two middle draws when it folds them.
    rtol = 2e-3 if name == "rhat" else 1e-8
    np.testing.assert_allclose(getattr(diagnostics, name)(x), REFERENCE[name](x), rtol=rtol)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(2, 5), st.integers(4, 40), st.floats(-0.9, 0.99), st.integers(0, 99))
def test_any_small_run_agrees_with_arviz(chains, draws, correlation, seed):
    x = np.round(64 * autoregression(correlation, (chains, draws), seed))
    for name in ("rhat", "ess_bulk", "ess_mean", "mcse"):
        np.testing.assert_allclose(getattr(diagnostics, name)(x), REFERENCE[name](x), rtol=1e-8)


@pytest.mark.parametrize("draws", [4, 50])
def test_nested_rhat_agrees_with_arviz(draws):
    x = assorted(12, draws)
    ids = np.arange(12) % 3
    expected = arviz.rhat_nested(x, ids, method="identity", **AXES)
    np.testing.assert_allclose(diagnostics.nested_rhat(x, ids), expected)
    np.testing.assert_allclose(diagnostics.nested_rhat(x[np.argsort(ids)], 3), expected)


@pytest.mark.parametrize("draws", [200, 201])
def test_statistics_match_the_single_functions(draws):
    x = assorted(4, draws)
    found = statistics(x)
    for name in SHARED:
        np.testing.assert_allclose(getattr(found, name), getattr(diagnostics, name)(x))
    np.testing.assert_allclose(found.mean, x.mean((0, 1)))
    np.testing.assert_allclose(found.sd, x.std((0, 1), ddof=1))
    np.testing.assert_allclose(found.chain_mean, x.mean(1))
    np.testing.assert_allclose(found.chain_sd, x.std(1, ddof=1))
    np.testing.assert_allclose(found.quantiles, np.quantile(x, [0.05, 0.5, 0.95], axis=(0, 1)))
    standard = (x - x.mean((0, 1))) / x.std((0, 1))
    np.testing.assert_allclose(found.kurtosis, (standard**4).mean((0, 1)), rtol=0.05)
    assert np.isnan(found.nested_rhat).all()


@pytest.fixture(params=["cpu", "gpu"])
def platform(request, monkeypatch):
    """Traced draws go back to NumPy on a CPU, and stay in XLA on any other platform."""
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    backend._compiled.clear_cache()


@pytest.mark.quick
def test_jit_vmap_and_blocks_give_the_same_statistics(monkeypatch, platform):
    x = np.stack([assorted(35, 41, seed) for seed in (0, 1)]).astype(np.float32)
    x[1, ..., 0], x[1, 2, 3, 1] = 7, np.nan
    expected = [statistics(part, part[:, 0]) for part in x]
    for kind in (backend.NumpyBackend, backend.Traced):
        monkeypatch.setattr(kind, "block_values", 3 * 35 * 41)
    assert_same(statistics(x[0], x[0, :, 0]), expected[0], 1e-5)
    traced = jax.jit(jax.vmap(statistics))(x, x[:, :, 0])
    for index, wanted in enumerate(expected):
        assert_same(type(traced)(*(np.asarray(part)[index] for part in traced)), wanted, 1e-3)


def test_traced_statistics_keep_float64_and_their_derivatives():
    x = autoregression(0.5, (2, 9, 1))
    with jax.enable_x64():
        found, change = jax.jvp(lambda x: statistics(x).quantiles, (x,), (np.ones_like(x),))
        np.testing.assert_allclose(jax.jit(diagnostics.rhat)(x), diagnostics.rhat(x), rtol=1e-12)
    np.testing.assert_allclose(found, statistics(x).quantiles)
    np.testing.assert_allclose(change, 1)


def test_single_functions_work_under_jit(platform):
    def everything(x):
        return [getattr(diagnostics, name)(x) for name in REFERENCE] + [
            diagnostics.nested_rhat(x, 2)
        ]

    x = np.round(4 * assorted(4, 50)[..., :6]).astype(np.int32).reshape(4, 50, 2, 3)
    np.testing.assert_allclose(jax.jit(everything)(x), everything(x), rtol=1e-3)


@pytest.mark.parametrize("name", REFERENCE)
def test_any_kind_of_array_gives_the_same_answer(name):
    function = getattr(diagnostics, name)
    bits = autoregression(0.5, (4, 60)) > 0
    for form in (bits, bits.tolist(), jnp.asarray(bits), bits.astype(int), bits.astype("f2")):
        np.testing.assert_allclose(function(form), function(bits.astype(float)), rtol=1e-4)
    assert function(bits).shape == ()
    assert function(np.zeros((4, 60, 0, 2))).shape == (0, 2)


@pytest.mark.parametrize("name", REFERENCE)
def test_undefined_cases_give_nan(name):
    x = autoregression(0.5, (4, 51, 4))
    x[..., 0], x[1, 25, 1], x[2, 3, 2] = 0.1, np.nan, np.inf
    assert np.isnan(getattr(diagnostics, name)(x)).tolist() == [True, True, True, False]
    assert np.isnan(getattr(diagnostics, name)(x[:, :3])).all()
    assert np.isnan(diagnostics.nested_rhat(x, 2)).tolist() == [True, True, True, False]
    if name in SHARED:
        assert np.isnan(getattr(statistics(x), name)).tolist() == [True, True, True, False]
        assert np.isnan(getattr(statistics(x[:, :3]), name)).all()


def test_constants_have_exact_moments():
    x = autoregression(0, (4, 100, 2)).astype(np.float32)
    x[..., 0], x[2, :, 1] = 0.1, 0.3
    found = statistics(x)
    assert (found.mean[0], found.sd[0], found.chain_sd[2, 1]) == (np.float32(0.1), 0, 0)


def test_a_fair_bit_has_finite_diagnostics():
    bits = np.random.default_rng(0).permutation(np.arange(4000) % 2).reshape(4, 1000, 1)
    found = statistics(bits)
    assert found.rhat < 1.01
    assert found.ess_tail > 3000


@pytest.mark.parametrize(("centre", "scale"), [(1e4, 1), (0, 1e-20), (3e20, 1e20)])
def test_float32_is_accurate_at_any_location_and_scale(centre, scale, platform):
    x = (centre + scale * autoregression(0.5, (32, 200, 2))).astype(np.float32)
    expected = statistics(x.astype(float), x[:, 0])
    for function in (statistics, jax.jit(lambda *x: statistics(*x))):
        for got, wanted in zip(function(x, x[:, 0]), expected, strict=True):
            assert got.dtype == np.float32
            np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=1e-6 * min(scale, 1))
    np.testing.assert_allclose(diagnostics.mcse(x), expected.mcse, rtol=2e-4)


def test_a_large_run_is_summarised_from_a_subset_of_chains():
    x = autoregression(0.5, (1024, 256, 3)).astype(np.float32)
    x[1, :, 1] += 20  # Chain 1 is not in the subset.
    x[..., 2] = 0
    x[1, 5, 2] = 1
    found = statistics(x)
    np.testing.assert_allclose(found.mean, x.mean((0, 1), dtype=float), atol=1e-6)
    np.testing.assert_allclose(found.ess_bulk[0], 1024 * 256 / 3, rtol=0.1)
    assert found.rhat[0] < 1.02
    assert found.rhat[1] > 1.1
    assert found.mcse[1] > 20 / 1024 * 0.9
    assert np.isfinite([getattr(found, name)[2] for name in SHARED]).all()


@pytest.mark.parametrize("draws", [1, 10])
def test_many_short_chains(draws):
    x = autoregression(np.array([0.0, 0.99]), (4100, 5 + draws, 2))
    found = statistics(x[:, 5:], anchor=x[:, 0])
    assert found.nested_rhat[0] < 1.01
    assert found.nested_rhat[1] > 1.5
    # Slow chains are worth about one draw each. The estimate's relative error is 2%.
    np.testing.assert_allclose(found.ess_bulk, [4100 * draws, 4100], rtol=0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: diagnostics.rhat(np.zeros(9)), ValueError, r"draws\[None\]"),
        (lambda: diagnostics.rhat({"a": np.zeros((2, 9))}), TypeError, "jax.tree.map"),
        (lambda: diagnostics.nested_rhat(np.zeros((6, 9)), 4), ValueError, "groups of one size"),
        (lambda: diagnostics.nested_rhat(np.zeros((6, 9)), 1), ValueError, "two or more"),
        (lambda: jax.jit(diagnostics.nested_rhat)(np.zeros((6, 9)), 2), TypeError, "Close over"),
        (lambda: statistics(np.zeros((6, 9))), ValueError, "Reshape"),
        (lambda: statistics(np.zeros((6, 9, 2)), np.zeros(6)), ValueError, "anchor must"),
        (lambda: running.start(4, 1, "f4", 0), ValueError, "total_draws"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def stream(x, capacity, count):
    """Feed `x` in chunks of `count` draws, padded with NaN to `capacity`."""
    state = running.start(len(x), x.shape[2], x.dtype, x.shape[1])
    for first in range(0, x.shape[1], count):
        part = x[:, first : first + count]
        padding = ((0, 0), (0, capacity - part.shape[1]), (0, 0))
        state = running.update(state, np.pad(part, padding, constant_values=np.nan), part.shape[1])
    return state


@pytest.mark.quick
@pytest.mark.parametrize(("draws", "count"), [(1, 1), (7, 3), (1001, 100), (1001, 37)])
def test_running_moments_match_stored_ones(draws, count):
    scales = np.array([1, 1e-20, 1e20, 0])
    x = (scales * autoregression(0.5, (32, draws, 4)) + [1e4, 0, 0, 0.1]).astype(np.float32)
    found, stored = running.statistics(stream(x, 100, count), x[:, 0]), statistics(x, x[:, 0])
    for name in ("sd", "chain_sd", "nested_rhat"):
        np.testing.assert_allclose(getattr(found, name), getattr(stored, name), rtol=1e-4)
    for name in ("mean", "chain_mean"):
        assert (abs(getattr(found, name) - getattr(stored, name)) <= 2e-3 * scales).all()
    assert np.isnan(found.quantiles).all()


@pytest.mark.parametrize("chains", [4, 256])
def test_running_errors_allow_for_autocorrelation(chains):
    x = autoregression(0.9, (chains, 640, 40)).astype(np.float32)
    state = stream(x, 640, 640)
    found = running.statistics(state)
    np.testing.assert_allclose(found.rhat, arviz.rhat(x, method="split", **AXES), rtol=1e-5)
    # Each estimate is good to about 30% with 4 chains, so the average of 40 is good to 5%.
    np.testing.assert_allclose(np.mean(found.mcse**2), 19 / (chains * 640), rtol=0.15)
    if chains == 4:
        assert_same(jax.jit(running.statistics)(state), found, 1e-3)


def test_running_statistics_of_an_unfinished_run():
    x = autoregression(0.5, (4, 50, 1)).astype(np.float32)
    found = running.statistics(running.update(running.start(4, 1, x.dtype, 1000), x, 50))
    np.testing.assert_allclose(found.sd, x.std(ddof=1), rtol=1e-5)
    assert np.isnan([found.rhat, found.mcse]).all()


def test_running_mean_of_3e7_values_in_float32():
    chunk = (10 + np.random.default_rng(0).exponential(size=(1, 1000, 1))).astype(np.float32)
    state = jax.lax.fori_loop(
        0,
        30_000,
        lambda _, state: running.update(state, chunk, 1000),
        running.start(1, 1, np.float32, 30_000_000),
    )
    found = running.statistics(state)
    np.testing.assert_allclose(found.mean, chunk.mean(dtype=float), rtol=3e-7)
    np.testing.assert_allclose(found.sd, chunk.std(dtype=float), rtol=1e-6)
