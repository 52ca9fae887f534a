"""A value equals itself, no rewrite moves a number across a comparison, and long sums are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.fused.machines import assert_same, on_gpu, one_step, run_fused

MACHINES = ["host", "packed", "emulated-4", *on_gpu(1, 64)]


def each_chain(machine, function, shared, carry):
    return jax.tree.map(lambda x: x[:, 0], run_fused(machine, one_step(function, shared, carry))[1])


@pytest.mark.parametrize("machine", MACHINES)
def test_the_derivative_of_a_maximum_finds_it(machine):
    rng = np.random.default_rng(0)
    v, matrix = rng.normal(size=(50, 10, 3)), rng.normal(size=(40, 35))
    v, matrix = v.astype(np.float32), matrix.astype(np.float32)

    def slopes(matrix, v):
        functions = (
            lambda v: (jnp.tanh(v).max(0) ** 2).sum(),
            lambda v: (jnp.exp(v * 0.3 + v[0]).min(1) ** 2).sum(),
            lambda v: (matrix @ jnp.resize(v, 35)).max(),
        )
        return [jax.grad(function)(v) for function in functions]

    assert_same(each_chain(machine, slopes, matrix, v), jax.vmap(slopes, (None, 0))(matrix, v))


@pytest.mark.parametrize("machine", MACHINES)
def test_numbers_stay_on_their_side(machine):
    t = np.linspace(0.1, 3, 30, dtype=np.float32) * np.arange(1, 60, dtype=np.float32)[:, None]
    matrix = np.random.default_rng(0).normal(size=(40, 35)).astype(np.float32)

    def truths(shared, t):
        tenth, matrix = shared
        products = matrix @ jnp.resize(t, 35)
        return {
            "count": (1 - t / t.max() >= 0).sum() == 30,
            "root": jnp.isfinite(jnp.sqrt(1 - t / t.max()).sum()),
            "sum": (jnp.minimum(t, t[0]) / t[0]).sum() == 30,
            "product": (t * tenth - t.max() * tenth).max() == 0,
            "scalar": jnp.stack([f(t[7]) == f(t)[7] for f in (jnp.log, jnp.log1p, jnp.tanh)]).all(),
            "vector": (jnp.exp(t[7] / 50) == jnp.exp(t / 50)).any(),
            "constant": jnp.stack([f(tenth) == f(0.1) for f in (jnp.log, jnp.sin, jnp.exp)]).all(),
            "row of a product": (products == products[3]).any(),
        }

    found = each_chain(machine, truths, (np.float32(0.1), matrix), t)
    assert [name for name, truth in found.items() if not truth.all()] == []


@pytest.mark.parametrize("machine", ["host", "packed", "emulated-1", *on_gpu(1, 64)])
def test_long_sums_keep_their_accuracy(machine):
    n = 10**6

    def totals(shared, one):
        tenths, groups = shared
        x = tenths * one
        return {
            "cumsum": x.cumsum()[-1],
            "backward": lax.cumsum(x, reverse=True)[0],
            "sum": x.sum(),
            "dot": x @ jnp.ones(n),
            "two axes": x.reshape(1000, 1000).sum(),
            "columns": x.reshape(n // 40, 40).sum(0)[7] * 40,
            "scatter": jnp.zeros(40).at[groups].add(x)[7] * 40,
            "few bins": jnp.zeros(2).at[groups % 2].add(x)[1] * 2,
            "pairs": lax.reduce((x, x), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])[
                1
            ],
            "logs": jnp.exp(lax.cumlogsumexp(jnp.log(x))[-1]),
            "infinite": 1e5 * (x.at[5].set(np.inf).sum() == np.inf),
        }

    shared = np.full(n, 0.1, np.float32), np.arange(n, dtype=np.int32) % 40
    for name, total in each_chain(machine, totals, shared, np.ones(1, np.float32)).items():
        tolerance = {"pairs": 3e-5, "logs": 3e-4}.get(name, 5e-6)
        np.testing.assert_allclose(total, 1e5, rtol=tolerance, err_msg=name)


def test_long_sums_keep_their_accuracy_in_float64():
    def totals(tenths, one):
        return (tenths * one).sum(), (tenths * one).cumsum()[-1]

    with jax.enable_x64():
        found = each_chain("host", totals, np.full(10**6, 0.1), np.ones(1))
    np.testing.assert_allclose(found, 1e5, rtol=1e-13)
