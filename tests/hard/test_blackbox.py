import math
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jmcmc as jm
from examples import scipy_reactor

KEY = jax.random.key(0)


class Gamma:
    """Gamma(3, 1), which notes where it is called, and fails after `budget` calls."""

    def __init__(self):
        self.reset()

    def reset(self, budget=math.inf):
        self.seen, self.budget = [], budget

    def __call__(self, p):
        self.seen.append(p["x"])
        if len(self.seen) > self.budget:
            raise ZeroDivisionError("the solver gave up")
        return 2 * math.log(p["x"]) - p["x"]


GAMMA = Gamma()
BOX = jm.blackbox(GAMMA)


def sample_gamma(budget=math.inf, start=1.0):
    GAMMA.reset(budget)
    init = start if isinstance(start, jm.Result) else {"x": start}
    return jm.sample(KEY, BOX, init, support={"x": jm.positive})


@pytest.fixture(scope="module")
def whole():
    return sample_gamma(), GAMMA.seen


@pytest.mark.quick
def test_the_default_is_right_and_wastes_no_call(whole):
    result, seen = whole
    assert isinstance(result.kernel.sampler, jm.FittedMetropolis)
    assert abs(result.mean["x"] - 3) < 4 * result.mcse["x"]
    assert min(seen) > 0 and {type(x) for x in seen} == {np.float64}
    assert len(seen) <= 4 * (result.state.count[0] + 1) + 1
    assert len(set(seen)) > 0.99 * len(seen)


def test_a_failure_keeps_the_draws_so_far(whole):
    result, seen = whole
    with pytest.raises(jm.SamplingError, match=r"(?s)x = .*in __call__.*gave up") as caught:
        sample_gamma(budget=len(seen) - 1990)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert len(GAMMA.seen) == len(seen) - 1989
    kept = caught.value.result
    assert not kept.ok and "stopped early" in kept.summary()
    assert 480 < kept.draw_count <= 502
    np.testing.assert_array_equal(kept.draws["x"], result.draws["x"][:, : kept.draw_count])
    assert sample_gamma(start=kept).ok


@pytest.mark.parametrize("budget", [0, 300])
def test_a_failure_before_any_draw(budget):
    with pytest.raises(jm.SamplingError, match="gave up") as caught:
        sample_gamma(budget)
    assert caught.value.result is None and len(GAMMA.seen) == budget + 1


def test_a_bad_start_is_refused_without_being_tried():
    with pytest.raises(ValueError, match="off the support"):
        sample_gamma(start=-1.0)
    assert -1 not in GAMMA.seen


def test_never_called_off_the_support_under_vmap():
    GAMMA.reset()
    shove = jm.Metropolis(propose=lambda key, p: {"x": p["x"] + 5 * jax.random.normal(key)})
    kernel = jm.kernel(BOX, shove, {"x": jm.positive})
    step = jax.jit(jax.vmap(lambda key, x: kernel(key, kernel.init({"x": x}))))
    states = step(jax.random.split(KEY, 100), np.linspace(-1, 2, 100))
    assert states.info.accepted.any() and min(GAMMA.seen) > 0


@pytest.mark.slow
def test_fitted_leaps_leave_a_skewed_target_invariant():
    def logdensity(p):
        return (
            jnp.log(p["a"])
            + 3 * jnp.log1p(-p["a"])
            + 2 * jnp.log(p["b"] / p["a"])
            - p["b"] / p["a"]
            - jnp.log(p["a"])
        )

    def exact(key):
        first, second = jax.random.split(key)
        a = jax.random.beta(first, 2.0, 4.0)
        return {"a": a, "b": a * jax.random.gamma(second, 3.0)}

    support = {"a": jm.interval(0, 1), "b": jm.positive}
    kernel, _ = jm.warmup(
        KEY, logdensity, {"a": 0.5, "b": 1.0}, jm.FittedMetropolis(), support=support, engine="scan"
    )
    assert kernel.sampler.share > 0.5
    jm.testing.check_invariance(KEY, kernel, exact)


@pytest.mark.slow
def test_reactor_from_the_prior():
    result, calls = scipy_reactor.main()
    assert result.ok and min(result.ess.values()) > 0.1 * calls
    # By importance sampling of the JAX model, with 400,000 effective draws.
    known = {"energy": 58864, "feed": 0.92942, "k2": 2.9442e-4, "log_a": 14.0987, "noise": 9.192e-3}
    for name, mean in known.items():
        assert abs(result.mean[name] - mean) < 4 * result.mcse[name]


def test_workers_run_closures_elsewhere_and_report_their_failures():
    here = os.getpid()
    box = jm.blackbox(lambda x: math.sqrt(x) + (os.getpid() == here), workers=2)
    np.testing.assert_allclose(jax.jit(jax.vmap(box))(np.arange(7.0) ** 2), np.arange(7))
    with pytest.raises(jm.SamplingError, match=r"(?s)at x = -4\..*<lambda>.*ValueError"):
        jax.vmap(box)(np.array([1.0, 2.0, 3.0, -4.0]))


def test_a_vectorized_function_gets_each_distinct_position_in_one_call():
    shapes = []

    def function(x):
        shapes.append(x.shape)
        return x.sum(1)

    points = np.arange(12.0).reshape(2, 3, 2) % 8
    values = jax.jit(jax.vmap(jax.vmap(jm.blackbox(function, vectorized=True))))(points)
    np.testing.assert_array_equal(values, points.sum(2))
    assert shapes == [(4, 2)]


@settings(max_examples=8)
@given(
    st.lists(
        arrays.arrays(
            st.sampled_from([np.float32, np.int32, np.int8, bool]),
            arrays.array_shapes(min_dims=0, max_dims=2, max_side=2),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_positions_arrive_whole(leaves):
    received = []
    jax.jit(jm.blackbox(lambda x: received.extend(x) or 0.0))(tuple(leaves)).block_until_ready()
    for sent, got in zip(leaves, received, strict=True):
        assert got.dtype == {"f": np.float64, "i": np.int64, "b": bool}[sent.dtype.kind]
        np.testing.assert_array_equal(got, sent)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: jm.blackbox(3), TypeError, "a function"),
        (lambda: jm.blackbox(abs, 0), ValueError, "1 or more"),
        (lambda: jm.blackbox(abs, 1.5), TypeError, "number of processes"),
        (lambda: jm.blackbox(abs, 2, vectorized=True), ValueError, "Leave workers out"),
        (lambda: jm.blackbox(threading.Lock().acquire, 2)(1.0), TypeError, "pickled"),
        (lambda: jm.blackbox(lambda x: None)(1.0), jm.SamplingError, "one real number"),
        (lambda: jm.blackbox(np.sum, vectorized=True)(1.0), jm.SamplingError, "each row"),
        (lambda: jm.sample(KEY, jm.blackbox(abs), 1.0, jm.HMC()), TypeError, "no gradient"),
    ],
)
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_workers_outlive_ctrl_c():
    def interrupted(x):
        signal.raise_signal(signal.SIGINT)
        return -x

    assert jm.blackbox(interrupted, workers=2)(3.0) == -3
