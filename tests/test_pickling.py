"""Results can be copied and pickled, and runs carry on from the copies, in any process."""

import copy
import dataclasses
import io
import math
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats

import jmcmc as jm
from jmcmc.tracing import staging
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import stage
from tests import test_staging
from tests.checks import assert_moments, assert_trees_equal, doubtful, key

DATA = np.array([0.5, 1.0, 3.0], np.float32)


def gamma(x):
    return special.xlogy(2.0, x) - x


def elsewhere(tree, dump=pickle.dump, load=pickle.load):
    """What another process would unpickle: its programs are read from their bytes."""
    dump(tree, file := io.BytesIO())
    staging._pickled.clear()
    file.seek(0)
    return load(file)


@pytest.fixture(scope="module")
def result():
    return jm.sample(key(), gamma, 1.0, support=jm.positive)


def step(result):
    return jax.vmap(result.kernel)(jax.random.split(key(3), 4), result.state)


def assert_whole(copied, result):
    assert_trees_equal(jax.tree.leaves(copied), jax.tree.leaves(result))
    assert (copied.ok, copied.problems) == (result.ok, result.problems)
    assert (copied.summary(), copied.engine) == (result.summary(), result.engine)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_in_the_same_process_compiles_nothing(result, duplicate, compilations):
    stepped, carried_on = step(result), jm.sample(key(1), gamma, result)
    copied = duplicate(result)
    with compilations() as seen:
        assert_trees_equal(copied, result)
        assert_whole(copied, result)
        assert_trees_equal(step(copied), stepped)
        assert_trees_equal(jm.sample(key(1), gamma, copied).draws, carried_on.draws)
    assert not seen


@pytest.mark.quick
def test_an_unpickled_kernel_and_state_make_the_same_step(result):
    kernel, state = elsewhere((result.kernel, result.state))
    assert kernel.target.logdensity.program != result.kernel.target.logdensity.program
    stepped = step(result.replace(kernel=kernel, state=state))
    np.testing.assert_allclose(stepped.position, step(result).position, rtol=1e-5)


def test_joblib_and_arviz(result):
    joblib = pytest.importorskip("joblib")
    copied = elsewhere(result, joblib.dump, joblib.load)
    assert_whole(copied, result)
    np.testing.assert_array_equal(copied.to_arviz().posterior["x"], result.draws)


def test_an_estimate_and_an_error_keep_their_runs():
    estimate = jm.expectation(key(), lambda x: x, gamma, 1.0, support=jm.positive)
    for copied in (elsewhere(estimate), copy.deepcopy(estimate)):
        assert (copied.value, copied.stderr, copied.ok) == (estimate.value, estimate.stderr, True)
        assert_whole(copied.result, estimate.result)
    with pytest.raises(jm.SamplingError) as raised:
        jm.sample(key(), gamma, 1.0, jm.Conditional(lambda k, x: -x), support=jm.positive, warmup=0)
    for copied in (elsewhere(raised.value), copy.deepcopy(raised.value)):
        assert (type(copied), str(copied)) == (type(raised.value), str(raised.value))
        assert_whole(copied.result, raised.value.result)


def arrays(x):
    matrix = jnp.eye(3) * x + 0.1
    solved = jnp.linalg.solve(matrix, DATA) + jnp.linalg.cholesky(matrix)[:, 0]
    picked = jnp.sort(solved).at[jnp.searchsorted(DATA, x)].add(jax.nn.relu(x))
    return jnp.logaddexp(picked, jnp.interp(x, DATA, DATA**2)).cumsum()[-1] + jnp.ldexp(x, 2)


def draws(x):
    first, second = jax.random.split(jax.random.key(1))
    return x * jax.random.gamma(first, 1 + x) + jax.random.categorical(second, DATA * x)


@pytest.mark.parametrize(
    "name", [*test_staging.WRAPPERS, "draws", pytest.param("arrays", marks=pytest.mark.quick)]
)
@stable_scan()
def test_an_unpickled_function_has_the_same_values_and_derivatives(name):
    helper = jax.jit(lambda x: (jax.nn.softplus(x) * DATA).sum())
    function = test_staging.WRAPPERS[name](helper) if name in test_staging.WRAPPERS else None
    staged = stage(function or globals()[name], test_staging.X)
    evaluate = jax.jit(jax.vmap(test_staging.differentiator(name), (None, 0)))
    points = np.array([0.7, 1.5], np.float32)
    np.testing.assert_allclose(evaluate(elsewhere(staged), points), evaluate(staged, points), 1e-5)


def test_a_custom_derivative_is_kept_and_its_second_order_is_refused():
    straight_through = jax.custom_jvp(lax.floor)
    straight_through.defjvp(lambda x, t: (straight_through(x[0]), 3 * t[0]))
    copied = elsewhere(stage(lambda x: straight_through(x) ** 2, test_staging.X))
    assert jax.grad(copied)(np.float32(2.5)) == 12
    with pytest.raises(NotImplementedError, match="first order"):
        jax.grad(jax.grad(copied))(np.float32(2.5))


def test_what_cannot_be_pickled_loses_only_the_kernel_s_call():
    lock = threading.Lock()

    def locked(x):
        with lock:
            return 2 * math.log(x) - x

    box = jm.blackbox(locked)
    result = doubtful(key(), box, 1.0, jm.Metropolis(), support=jm.positive, draws=50, warmup=100)
    copied = elsewhere(result)
    assert_whole(copied, result)
    with pytest.raises(RuntimeError, match=r"cannot be pickled.*jm\.sample"):
        step(copied)
    assert_trees_equal(*(doubtful(key(1), box, run, draws=50).draws for run in (copied, result)))


def test_a_program_from_another_jax_is_refused(result):
    program = elsewhere(result).kernel.target.logdensity.program
    with pytest.raises(RuntimeError, match=r"traced by JAX 0\.4"):
        dataclasses.replace(program.serialized, environment="JAX 0.4").read()


def conditional():
    def logdensity(p):
        return gamma(p["rate"]) + stats.gamma.logpdf(p["x"], 2, scale=1 / (1 + p["rate"]))

    exact = jm.Conditional(lambda k, p: jax.random.gamma(k, 2.0) / (1 + p["rate"]))
    sampler = jm.Gibbs({"rate": jm.Slice(), "x": exact})
    return logdensity, {"rate": 1.0, "x": 1.0}, sampler, jm.positive


def dependent():
    import numpyro
    from numpyro import distributions

    def model():
        rate = numpyro.sample("rate", distributions.Gamma(3.0, 1.0))
        numpyro.sample("x", distributions.Uniform(0, jax.nn.softplus(rate)))

    logdensity, init, support = jm.from_numpyro(model)
    return logdensity, init, None, support


def blackbox():
    box = jm.blackbox(lambda p: 2 * math.log(p["rate"]) - p["rate"])
    return box, {"rate": 1.0}, jm.Metropolis(), jm.positive


def tempered():
    reference = lambda k: {"rate": 4 * jax.random.exponential(k)}, lambda p: -p["rate"] / 4
    sampler = jm.Tempered(jm.Metropolis(), 3, reference=reference)
    return lambda p: gamma(p["rate"]), {"rate": 1.0}, sampler, jm.positive


def carry_on(folder):
    """Runs in a fresh process."""
    for path in Path(folder).iterdir():
        logdensity, *_ = globals()[path.name]()
        copied = pickle.loads(path.read_bytes())
        seen = copied.summary(), step(copied).position
        path.write_bytes(pickle.dumps((*seen, jm.sample(key(1), logdensity, copied, draws=2000))))


@pytest.mark.parametrize(
    "case",
    [
        conditional,
        *(pytest.param(c, marks=pytest.mark.slow) for c in (dependent, blackbox, tempered)),
    ],
)
def test_a_run_carries_on_in_a_fresh_process(case, tmp_path):
    logdensity, init, sampler, support = case()
    result = jm.sample(key(), logdensity, init, sampler, support=support, draws=2000)
    path = tmp_path / case.__name__
    path.write_bytes(pickle.dumps(result))
    code = f"from tests.test_pickling import carry_on; carry_on({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[1])
    summary, stepped, later = pickle.loads(path.read_bytes())
    assert summary == result.summary()
    np.testing.assert_allclose(stepped["rate"], step(result).position["rate"], rtol=1e-4)
    assert later.ok and (later.state.count == result.state.count + 2000).all()
    assert_trees_equal(*(jax.tree.leaves(run.kernel.sampler) for run in (later, result)))
    assert_moments(later.draws["rate"], 3, 3**0.5)
