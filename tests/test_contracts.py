"""What every sampler promises. To cover a new one, add it to `contract_cases.py`."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.core import random
from tests.checks import assert_trees_equal, doubtful, key
from tests.contract_cases import CASES

QUICK = ("Metropolis", "HMC, refined", "Gibbs with Enumerate, shuffled")
every_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.quick] * (name in QUICK))
        for name, case in CASES.items()
    ],
)


def kernel_of(case, logdensity=None, dtype=np.float32):
    return jm.kernel(logdensity or case.model.logdensity, case.ready(dtype), case.model.support)


def test_every_public_sampler_has_a_case():
    public = {
        name
        for name, value in vars(jm).items()
        if isinstance(value, type) and issubclass(value, jm.Sampler)
    } - {"Sampler", "Unconstrained"}
    covered = {word for name in CASES for word in name.replace(",", "").split()}
    assert public <= covered


@every_case
def test_leaves_the_target_invariant_and_moves_under_jit_vmap_and_a_loop(case):
    assert jm.testing.check_invariance(key(), kernel_of(case), case.model.exact) > 1e-5


@every_case
@pytest.mark.parametrize(
    "x64, dtype", [(False, np.float32), (True, np.float32), (True, np.float64)]
)
def test_keeps_the_structure_and_dtypes(case, x64, dtype):
    shapes = jax.eval_shape(case.model.exact, key())
    position = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, dtype if x.dtype.kind == "f" else x.dtype), shapes
    )
    with jax.enable_x64(x64):
        kernel = kernel_of(case, dtype=dtype)
        state = jax.eval_shape(kernel.init, position)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, jax.eval_shape(kernel, key(), state))
        chex.assert_trees_all_equal_shapes_and_dtypes(state.position, position)


@every_case
def test_is_reproducible_and_evaluates_the_density_no_more_than_it_must(case):
    calls = []

    def logdensity(position):
        jax.debug.callback(lambda _: calls.append(1), position)
        return case.model.logdensity(position)

    # A spin sampler reads its model's couplings, and cannot be given a wrapped density.
    kernel = kernel_of(case, None if case.evaluations == 0 else logdensity)
    state = jax.jit(lambda key: kernel.init(case.model.exact(key)))(key())
    step = jax.jit(kernel.__call__)
    jax.effects_barrier()
    calls.clear()
    first = step(key(1), state)
    jax.effects_barrier()
    assert len(calls) == (first.info.steps if case.evaluations is None else case.evaluations)
    assert_trees_equal(first, step(key(1), state))
    assert first.count == 1
    np.testing.assert_allclose(first.logdensity, case.model.logdensity(first.position), atol=1e-4)


@every_case
def test_the_fused_engine_takes_the_steps_that_the_kernel_takes(case):
    model, chains, draws = case.model, 16, 4
    options = {"support": model.support, "chains": chains, "warmup": 0, "draws": draws}
    result = doubtful(key(), model.logdensity, model.exact, case.ready(), **options, engine="fused")
    kernel = kernel_of(case)

    def chain(number):
        def step(state, count):
            state = kernel(random.fold(key(), count, number), state)
            return state, state.position

        start = kernel.init(model.exact(random.fold(key(), 2**32 - 1, number)))
        return jax.lax.scan(step, start, jnp.arange(draws))[1]

    expected = jax.jit(jax.vmap(chain))(jnp.arange(chains))
    for got, wanted in zip(jax.tree.leaves(result.draws), jax.tree.leaves(expected), strict=True):
        # Rounding may tip one chain's decision, after which it goes its own way.
        agree = np.isclose(got, wanted, rtol=1e-3, atol=1e-3).reshape(chains, -1).all(1)
        assert agree.sum() >= chains - 1


@pytest.mark.quick
def test_kernels_run_under_shard_map():
    program = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
if hasattr(jax.config, "jax_scan3"):
    jax.config.update("jax_scan3", False)  # This program has a scan of its own.
import numpy as np
from tests.test_contracts import CASES, kernel_of

mesh, by_chain = jax.make_mesh((2,), ("chains",)), jax.P("chains")
keys = jax.random.split(jax.random.key(0), 4)
for case in CASES["NUTS"], CASES["Gibbs with Enumerate, shuffled"]:
    kernel = kernel_of(case)

    @jax.vmap
    def chains(key):
        step = lambda state, key: (kernel(key, state), None)
        start = kernel.init(case.model.exact(key))
        return jax.lax.scan(step, start, jax.random.split(key, 3))[0].logdensity

    sharded = jax.jit(jax.shard_map(chains, mesh=mesh, in_specs=by_chain, out_specs=by_chain))
    got = sharded(jax.device_put(keys, jax.NamedSharding(mesh, by_chain)))
    np.testing.assert_allclose(got, jax.jit(chains)(keys), rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_importing_changes_no_setting_and_starts_no_backend():
    # The number of CPU devices can only be set before a backend has started.
    program = (
        "import jax; before = dict(jax.config.values); import jmcmc;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
