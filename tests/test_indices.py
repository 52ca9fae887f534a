"""A constant index out of range is an error, unless the code says what it means or masks it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ops import segment_sum
from jax.scipy import stats

import jmcmc as jm
from jmcmc.tracing.indices import evaluate
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import stage
from tests.checks import assert_moments, key

EFFECT = np.zeros(3, np.float32)
GROUP = np.array([0, 2, 1, 2, 0], np.int32)
Y = np.array([0.5, 2.0, -1.0, 1.0, 0.0], np.float32)
EDGES = np.array([0.5, 1.5, 2.5], np.float32)


def total(step, *rows, **options):
    return lax.scan(lambda c, row: (c + step(*row), None), 0.0, rows, **options)[0]


def which(x):
    return (x[0] > 0).astype(int)


def ragged(x, g):
    sizes = jnp.diff(jnp.sort(g), prepend=0, append=0)
    return lax.scan(lambda start, size: (start + size, x[start]), 0, sizes)[1]


# Functions of the effects and the groups. Each is in range for GROUP, and reads 3 for GROUP + 1.
READS = {
    "brackets": lambda x, g: x[g],
    "a column": lambda x, g: jnp.outer(x, x)[:, g],
    "beside a varying index": lambda x, g: jnp.outer(x, x)[g, which(x) + 0 * g],
    "beside a varying scalar": lambda x, g: jnp.outer(x, x)[which(x), g[1]],
    "add": lambda x, g: x.at[g].add(Y),
    "set": lambda x, g: x.at[g[1]].set(0.0),
    "segment_sum": lambda x, g: segment_sum(Y, g, 3) @ x,
    "take": lambda x, g: jnp.take(x, g),
    "take_along_axis": lambda x, g: jnp.take_along_axis(jnp.outer(Y, x), g[:, None], 1),
    "dynamic_slice": lambda x, g: lax.dynamic_slice(x, (g[1],), (1,)),
    "dynamic_update_slice": lambda x, g: lax.dynamic_update_slice(x, x[:1], (g[1],)),
    "from floats": lambda x, g: x[jnp.round(g * 1.0).astype(int)],
    "nested groups": lambda x, g: x[g[jnp.argsort(Y)]],
    "digitize": lambda x, g: x[jnp.digitize(g * 1.0, EDGES)],
    "uint8": lambda x, g: x[g.astype(np.uint8)],
    "vmap": lambda x, g: jax.vmap(lambda i: x[i])(g),
    "jit": lambda x, g: jax.jit(lambda x: jnp.take(x, g))(x),
    "checkpoint": lambda x, g: jax.checkpoint(lambda x: x[g])(x),
    "scan": lambda x, g: total(lambda i: x[i], g),
    "reverse scan": lambda x, g: total(lambda i, y: y * x[i], g, Y, reverse=True),
    "scan in a scan": lambda x, g: total(lambda row: total(lambda i: x[i], row), jnp.stack([g, g])),
    "jit in a scan": lambda x, g: total(jax.jit(lambda t: x[g[t]]), np.arange(5)),
    "a later step": lambda x, g: lax.scan(lambda c, i: (x[i], c), 0.0, g)[1],
    "fori_loop": lambda x, g: lax.fori_loop(0, 5, lambda t, c: c + x[g[t]], 0.0),
    "running offset": ragged,
    "while": lambda x, g: lax.while_loop(lambda c: c < 1, lambda c: c + x[g].sum() ** 2, x[0]),
    "cond": lambda x, g: lax.cond(x[0] > 0, lambda: x[g].sum(), lambda: x[0]),
    "another mask": lambda x, g: jnp.where(Y > 1, stats.norm.logpdf(Y, x[g]), 0),
    "a varying mask": lambda x, g: jnp.where(x[0] > Y, x[g], 0),
    "a product": lambda x, g: stats.poisson.logpmf(GROUP, jnp.exp(jnp.tri(5) @ x[g])),
}
# These are given GROUP + 1, in which 3 stands for a missing group.
MEANT = {
    "clip": lambda x, g: x.at[g].get(mode="clip"),
    "fill": lambda x, g: x.at[g].get(mode="fill", fill_value=0),
    "take with a filler": lambda x, g: jnp.take(x, g, fill_value=0),
    "take with a mode": lambda x, g: functools.partial(jnp.take, mode="clip")(x, g),
    "wrap": lambda x, g: jnp.take(x, g, mode="wrap"),
    "drop": lambda x, g: x.at[g].add(Y, mode="drop"),
    "segment_sum": lambda x, g: segment_sum(Y, g, 3, mode="drop") @ x,
    "from the end": lambda x, g: x[-g] + x[-1],
    "varying": lambda x, g: x[g + which(x)],
    "unused": lambda x, g: (x[g], x)[1],
    "where": lambda x, g: jnp.where(g < 3, stats.norm.logpdf(Y, x[g]), 0).sum(),
    "where, later": lambda x, g: jnp.where(g < 3, jnp.outer(x, x)[g].sum(1), 0).sum(),
    "where, after a solve": lambda x, g: jnp.where(g < 3, jnp.linalg.solve(np.eye(5), x[g]), 0),
    "sum where": lambda x, g: x[g].sum(where=g < 3),
    "a mask that partly varies": lambda x, g: jnp.where((g < 3) & (x[0] > Y), x[g], 0),
    "a mask from a special function": lambda x, g: jnp.where(lax.lgamma(g + 1.0) < 1, x[g], 0),
    "weights": lambda x, g: (g < 3) * x[0] * x[g],
    "a dot with weights": lambda x, g: x[g] @ (g < 3),
    "zeros dropped": lambda x, g: segment_sum(jnp.where(g < 3, x[g], 0), g, 3),
    "sliced off": lambda x, g: x[g][::2],
    "masked in a scan": lambda x, g: lax.scan(
        lambda c, i: (jnp.where(i < 3, c + x[i], c), c), 0.0, g
    ),
    "cond in a scan": lambda x, g: total(lambda i: lax.cond(i < 3, lambda: x[i], lambda: 0.0), g),
    "read ahead": lambda x, g: lax.scan(lambda c, t: (x[t + 1], c), x[0], np.arange(3))[1],
    "interp": lambda x, g: jnp.interp(g * 2.0, EDGES, x),
    "bincount": lambda x, g: jnp.bincount(g, Y, length=3) @ x,
    "repeat": lambda x, g: jnp.repeat(x, g[:3], total_repeat_length=4),
    "linalg": lambda x, g: (
        jnp.linalg.slogdet(jnp.outer(Y, Y))[1] + jax.scipy.linalg.expm(x[:, None] * x)
    ),
}


def staged(function, groups):
    groups = jax.device_put(groups)
    return stage(lambda x: function(x, groups), EFFECT)


def cases(table, *quick):
    return [pytest.param(name, marks=[pytest.mark.quick] * (name in quick)) for name in table]


@pytest.mark.parametrize(
    "name", cases(READS, "brackets", "take", "vmap", "fori_loop", "checkpoint")
)
def test_groups_that_count_from_one_are_refused(name, compilations):
    with compilations() as seen:
        staged(READS[name], GROUP)
        with pytest.raises(IndexError, match=r"Index 3 .* length 3, at \S*test_indices.py:\d+, `"):
            staged(READS[name], GROUP + 1)
    assert not seen


@pytest.mark.parametrize("name", cases(MEANT, "drop", "where", "masked in a scan"))
def test_an_index_that_is_meant_or_masked_is_no_error(name):
    assert staged(MEANT[name], GROUP + 1).program is staged(MEANT[name], GROUP).program


def test_a_mode_on_one_line_does_not_excuse_an_equal_program():
    excused = staged(MEANT["drop"], GROUP + 1)
    assert staged(READS["add"], GROUP).program is excused.program
    with pytest.raises(IndexError, match=r'`"add": lambda'):
        staged(READS["add"], GROUP + 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[GROUP + 1], "subtract 1"),
        (lambda x: x[GROUP - 4], "Index -4 is.* Check the index"),
        (lambda x: x[GROUP * 4], "Indices 4, 8 are"),
        (lambda x: x[3], "Index 3 is"),
        (lambda x: x[-5], "Index -5 is"),
        (lambda x: segment_sum(Y, GROUP - 1, 3) @ x, "Index -1 is.* drop the update"),
        (lambda x: lax.dynamic_slice(x, (2,), (2,)), "Index 2 is .* a slice of 2"),
        (lambda x: lax.fori_loop(0, 3, lambda t, c: c + x[t + 1], 0.0), "Index 3 is"),
    ],
)
def test_the_error_names_the_index_as_it_was_written(function, message):
    with pytest.raises(IndexError, match=message):
        stage(function, EFFECT)


def model(groups):
    return lambda x: stats.norm.logpdf(Y, x[groups]).sum() + stats.norm.logpdf(x).sum()


def test_the_density_keep_and_samplers_functions_are_all_checked():
    with pytest.raises(IndexError, match="subtract 1"):
        jm.sample(key(), model(GROUP + 1), EFFECT)
    with pytest.raises(IndexError, match="subtract 1"):
        jm.sample(key(), model(GROUP), EFFECT, keep=lambda x: x[GROUP + 1])
    with pytest.raises(IndexError, match="subtract 1"):
        jm.sample(key(), None, EFFECT, jm.Conditional(lambda k, x: segment_sum(Y, GROUP + 1, 3)))
    with pytest.raises(IndexError, match="subtract 1"):
        jax.jit(lambda k: jm.sample(k, model(GROUP + 1), EFFECT))(key())


def test_libraries_are_checked_only_for_the_user_s_own_indices():
    import diffrax
    import numpyro
    from numpyro import distributions

    def solved(x):
        path = diffrax.LinearInterpolation(jnp.asarray(EDGES), x)
        term, times = diffrax.ODETerm(lambda t, y, _: path.evaluate(t)), diffrax.SaveAt(ts=EDGES)
        solution = diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 3.0, 0.5, 0.0, saveat=times)
        return solution.ys + path.evaluate(9.0)

    def grouped():
        effect = numpyro.sample("effect", distributions.Normal().expand([3]))
        numpyro.sample("y", distributions.Normal(effect[GROUP + 1]), obs=Y)

    assert stage(solved, EFFECT).shape().shape == (3,)
    with pytest.raises(IndexError, match=r'`numpyro.sample\("y"'):
        jm.from_numpyro(grouped)


@stable_scan()
@pytest.mark.slow
def test_traced_groups_out_of_range_give_a_run_that_is_not_ok():
    run = jax.jit(jax.vmap(lambda groups: jm.sample(key(), model(groups), EFFECT, engine="scan")))
    results = run(np.stack([GROUP, GROUP + 1]))
    assert results.ok.tolist() == [True, False]
    precision = 1 + np.bincount(GROUP)
    assert_moments(results.draws[0], np.bincount(GROUP, Y) / precision, precision**-0.5)


def test_numpy_evaluates_as_jax_does():
    def operations(g, y):
        table = jnp.outer(g - 1, g + 1)
        return [
            *(table // 2, table % -2, lax.round(y * 3), jnp.round(y * 3), (y / 0).astype(int)),
            *(table[g, ::-1], table[:, g * 4], table.at[g * 3, g].get(mode="fill", fill_value=7)),
            *(
                table.at[g * 3].add(g),
                table.at[:, 1].set(g),
                jnp.take_along_axis(table, table % 5, 1),
            ),
            *(jax.vmap(lambda row, i: lax.dynamic_slice(row, (i * 2,), (2,)))(table, g), table[9]),
            *(lax.pad(table, 9, [(1, -1, 1), (-2, 1, 0)]), lax.cumsum(table, 1, reverse=True)),
            *(
                jnp.argsort(table, 0),
                table.argmax(1),
                table @ g,
                jnp.tile(g, 2),
                *jnp.split(g, [2]),
            ),
            *(
                jnp.einsum("ab,ac->cab", table, table),
                table.sort(),
            ),
            *(lax.dynamic_update_slice(g, g[:2], (g[1] * 9,)), jnp.stack([*g]), table.T.ravel()),
        ]

    with stable_scan(), np.errstate(all="ignore"):
        ours = evaluate.with_numpy(jax.make_jaxpr(operations)(GROUP, Y))(GROUP, Y)
        jax.tree.map(np.testing.assert_array_equal, ours, jax.jit(operations)(GROUP, Y))
