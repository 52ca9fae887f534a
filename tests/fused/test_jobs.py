"""Whole jobs: many steps, many chains, `vmap`, and the choice of engine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import engines
from jmcmc.engines import Job, scan
from jmcmc.engines.fused import builds, cuda, host, interleave, runtime
from tests.fused.machines import assert_same, fuse, machine, on_gpu, one_step, run_fused, run_scan

ROWS, GROUPS = 150, 40


def regression(shared, carry, index):
    """Gradient ascent with some noise, on a Poisson model with an effect for each group."""
    x, y, group = shared

    def logdensity(p):
        rate = x @ p["beta"] + p["effect"][group]
        return (jnp.log1p(y) * rate - jnp.exp(rate)).mean() - (p["effect"] ** 2).sum()

    value, slope = jax.value_and_grad(logdensity)(carry["position"])
    noise = jnp.sin(jax.random.key_data(carry["key"])[1] % 7 + index)
    position = jax.tree.map(lambda p, g: p + 0.1 * g + 0.01 * noise, carry["position"], slope)
    carry = carry | {"position": position, "rose": value > carry["value"], "value": value}
    return carry, (position, carry["rose"], carry["nothing"])


def job(chains=5, count=6, seed=0):
    rng = np.random.default_rng(seed)
    shared = (
        rng.normal(size=(ROWS, 3)).astype(np.float32),
        rng.poisson(2, ROWS).astype(np.float32),
        rng.integers(GROUPS, size=ROWS, dtype=np.int32),
    )
    position = {
        name: rng.normal(0, 0.3, (chains, size)).astype(np.float32)
        for name, size in (("beta", 3), ("effect", GROUPS))
    }
    carry = {"position": position, "key": jax.random.split(jax.random.key(seed), chains)}
    carry |= {"value": np.zeros(chains, np.float32), "rose": np.zeros(chains, bool)}
    return Job(regression, shared, carry | {"nothing": np.zeros((chains, 0), np.int32)}, count, 6)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("host", marks=pytest.mark.quick),
        "packed",
        *(f"emulated-{lanes}" for lanes in (1, 32, 64)),
        *on_gpu(0, *cuda.LANES),
    ],
)
def test_a_job_matches_the_scan_engine(name):
    assert_same(run_fused(name, job(35)), run_scan(job(35)))


@pytest.mark.parametrize("name", ["emulated-8", *on_gpu(8)])
def test_arrays_too_large_for_shared_memory(name, monkeypatch):
    monkeypatch.setattr(cuda, "_SHARED_A_BLOCK", 700)
    assert_same(run_fused(name, job()), run_scan(job()))


@pytest.mark.parametrize("name", ["host", "packed", "emulated-4", *on_gpu(0)])
def test_nested_vmaps_are_one_launch(name):
    jobs = [job(seed=seed) for seed in range(3)]
    x, _, group = jobs[0].shared
    ys = np.stack([each.shared[1] for each in jobs])
    carries = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(each.carry for each in jobs))

    def nested(run):
        def last(scale, y, carry, count):
            return run(Job(regression, (scale * x, y, group), carry, count, 6))[0]

        inner = jax.vmap(last, (None, 0, 0, None))
        return jax.jit(jax.vmap(inner, (0, None, None, 0)))

    args = np.float32([1.0, 0.5]), ys, carries, np.int32([0, 4])
    with jax.default_device(machine(name)[1]):
        launch = nested(lambda job: fuse(name, job))
        assert str(launch.trace(*args).jaxpr).count("fused_chains") == 1
        assert_same(launch(*args), nested(scan.run)(*args), slack=10 if "gpu" in name else 1)


@pytest.mark.parametrize("name", ["host", "packed"])
def test_results_do_not_depend_on_the_threads_or_on_the_other_chains(name, monkeypatch):
    many = job(11)
    monkeypatch.setattr(host, "_cores", lambda: 5)
    together = run_fused(name, many)
    monkeypatch.setattr(host, "_cores", lambda: 1)
    alone = run_fused(name, many._replace(carry=jax.tree.map(lambda x: x[-2:], many.carry)))
    assert_same(alone, jax.tree.map(lambda x: x[-2:], together), slack=0)


def test_new_data_and_more_chains_compile_nothing():
    run_fused("host", job())
    before = set(runtime.kernels._futures)
    assert_same(run_fused("host", job(7, seed=1)), run_scan(job(7, seed=1)))
    assert set(runtime.kernels._futures) == before


def test_a_job_may_record_nothing_and_close_over_tracers():
    def walk(scale, engine):
        def window(x, count):
            counting = Job(lambda _, x, i: (x + scale * i, None), (), x, count, 0)
            return engines.run(counting, engine)[0], None

        return jax.lax.scan(window, jnp.zeros(2), jnp.array([3, 0, 100]))[0]

    np.testing.assert_array_equal(jax.jit(walk, static_argnums=1)(2.0, "fused"), [9906, 9906])


def test_a_job_with_stopped_gradients_runs_inside_grad():
    def loss(theta):
        adding = Job(lambda t, x, _: (x + t, x), jax.lax.stop_gradient(theta), jnp.zeros(2), 3, 3)
        return theta * jax.jit(lambda: engines.run(adding, "fused")[0].sum())()

    with jax.checking_leaks():
        assert jax.grad(loss)(2.0) == 12


@pytest.mark.quick
def test_interleaved_loops_take_each_element_once(monkeypatch):
    """Whole turns, a last vector that overlaps, and one that is idle."""
    monkeypatch.setattr(interleave, "_HOT", 0)
    lengths = 17, 48, 64, 100, 113, 128, 227
    rng = np.random.default_rng(0)
    carry = [rng.normal(size=(2, length)).astype(np.float32) for length in lengths]

    def function(_, rows):
        return [(jnp.exp(x), jnp.exp(x).sum(), (jnp.exp(x) > 1).sum()) for x in rows]

    case = one_step(function, (), carry)
    assert_same(run_fused("host", case), run_scan(case))


def test_a_long_sum_keeps_its_accuracy():
    y = np.full(2_000_000, 1.1, np.float32)
    total = run_fused("host", one_step(lambda y, x: (x * y).sum(), y, np.ones(1, np.float32)))[1]
    np.testing.assert_allclose(total, 2.2e6, rtol=2e-5)


def test_a_loop_in_a_branch_not_taken_does_not_run():
    def guarded(step, x):
        def endless():
            return jax.lax.while_loop(lambda t: t < 1, lambda t: t + step, 0.0)

        return jax.lax.cond(x > 0, endless, lambda: x)

    assert run_fused("host", one_step(guarded, np.float32(0), np.float32([-1])))[1] == -1


def chosen(function, engine="auto", chains=2, size=4):
    outcome = []

    def run(x):
        outcome.append(engines.run(one_step(lambda _, x: function(x), (), x), engine)[2])

    jax.eval_shape(run, jax.ShapeDtypeStruct((chains, size), np.float32))
    return outcome[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jnp.convolve(x, x), "convolution"),
        (lambda x: abs(jnp.fft.fft(x)), "complex"),
        (lambda x: (x.astype(jnp.bfloat16) * 2).astype(x.dtype), "bf16"),
        (lambda x: jnp.linalg.eigvalsh(jnp.outer(x, x)), "eigh"),
        (
            lambda x: jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="sequential"),
            "callback",
        ),
        (lambda x: jax.debug.print("{}", x), "side effect"),
        (lambda x: jnp.sort(jnp.tile(x, 100)), "sort"),
        (lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, [2], [1], "VALID"), "reduce_window"),
    ],
)
def test_an_unsupported_operation_is_named(function, named):
    engine = chosen(function)
    assert engine == "scan"
    assert named in engine.reason
    with pytest.raises(ValueError, match=named):
        chosen(function, "fused")


def test_auto_leaves_large_matrix_products_to_xla():
    def product(x):
        return (jnp.ones((5000, 1)) * x) @ x

    assert chosen(product, chains=256, size=4) == "fused"
    assert "matrix products" in chosen(product, chains=256, size=1000).reason
    assert chosen(product, "fused", chains=256, size=1000) == "fused"


def test_many_chains_of_a_small_model_share_vectors():
    with jax.default_device(jax.devices("cpu")[0]):
        assert "16 chains to a vector" in chosen(jnp.square, chains=64, size=1).reason
        assert "vector" not in chosen(jnp.square, chains=4, size=1).reason
        assert "vector" not in chosen(jnp.sum, chains=64, size=1000).reason


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="'quick'"):
        chosen(jnp.sin, "quick")


@pytest.mark.parametrize(("compiler", "said"), [("no-such-compiler", "no C"), ("false", "failed")])
def test_auto_says_when_there_is_no_working_compiler(compiler, said, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(runtime, "_runtimes", builds.Builds())
    monkeypatch.setattr(runtime, "_loaded", [])
    with jax.default_device(jax.devices("cpu")[0]):
        engine = chosen(jnp.sin)
    assert engine == "scan"
    assert said in engine.reason
