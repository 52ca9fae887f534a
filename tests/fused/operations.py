"""Every operation that the fused engine supports. Each family is compiled as one kernel.

A family takes the data that all chains share, and one chain's values, and gives a dict of results.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special, stats

CHAINS = 3
EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    1.5,
    3e9,
    -3e9,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
    1e-20,
    90,
    -90,
]
INTEGER_EDGES = [0, 1, -1, 2, -7, 31, 32, 33, 2**31 - 1, -(2**31), 5]


def arguments(dtype):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    def pairs(values, dtype):
        return [np.tile(x.ravel().astype(dtype), (CHAINS, 1)) for x in np.meshgrid(values, values)]

    shared = {"tall": normal(70, 3), "wide": normal(45, 20), "square": normal(37, 37)}
    shared["groups"] = rng.integers(-3, 40, 70).astype(np.int32)
    own = {
        "s": normal(CHAINS),
        "x": normal(CHAINS, 3),
        "y": normal(CHAINS, 70),
        "z": normal(CHAINS, 37),
    }
    own |= {
        "m": normal(CHAINS, 3, 3),
        "big": normal(CHAINS, 7, 7),
        "cube": normal(CHAINS, 2, 19, 5),
    }
    own["i"] = np.array([1, -50, 99], np.int32)  # in range, below it and above it
    own["few"] = np.array([[0, 2, 2], [-9, 1, 80], [69, -1, 3]], np.int32)
    own["a"], own["b"] = pairs(EDGES, dtype)
    own["p"], own["q"] = pairs(INTEGER_EDGES, np.int32)
    own["integers"] = {t: pairs(INTEGER_EDGES, t) for t in ("int32", "uint32", "int8")}
    own["key"] = rng.integers(2**32, size=(CHAINS, 2), dtype=np.uint32)
    return shared, own


def elementwise(v):
    unary = (
        *(lax.neg, lax.abs, lax.sign, lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.sqrt),
        *(lax.rsqrt, lax.cbrt, lax.floor, lax.ceil, lax.round, lax.logistic, lax.is_finite),
        *(jnp.rint, jnp.log2, jnp.signbit, jnp.isnan),
    )
    binary = lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.atan2, lax.pow
    comparisons = lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge
    return {
        **{f.__name__: (f(v.a), f(3 * v.s)) for f in unary},
        **{f.__name__: (f(v.a, v.b), f(v.s, v.x[0])) for f in (*binary, *comparisons)},
        **{f.__name__: (f(v.y), f(v.s)) for f in (lax.sin, lax.cos, lax.tan, lax.exp2)},
        **{t: (v.a.astype(t), (1e10 * v.s).astype(t)) for t in ("int32", "uint32", "int8", "bool")},
        "clamp": lax.clamp(v.s, v.a, v.s + 1),
        "powers": (v.a**2.0, v.a**3, v.a**-2),
        "nextafter": jnp.nextafter(v.y, v.s),
        "bits": lax.bitcast_convert_type(v.y.astype(np.float32), np.int32),
    }


def integers(v):
    binary = (
        *(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt),
        *(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic),
        *(lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor),
    )
    unary = lax.neg, lax.bitwise_not, lax.population_count, lax.clz, lax.sign
    results = {}
    for dtype, (p, q) in v.integers.items():
        results |= {f"{f.__name__} {dtype}": (f(p, q), f(p[9], q[22])) for f in binary}
        results |= {f"{f.__name__} {dtype}": (f(p), f(p[9])) for f in unary}
    yes, also = v.p > 0, v.q > 0
    results["bools"] = yes & also, yes | also, yes ^ also, ~yes, yes < also, yes == (v.s > 0)
    results["others"] = abs(v.p), v.p.astype(v.s.dtype), v.p ** (v.q % 7), v.p // 3, v.p % -3
    results["casts"] = [v.p.astype(dtype) for dtype in ("uint8", "int16", "uint32", "bool")]
    return results


def special_functions(v):
    positive, unit = abs(v.y) + 0.1, special.expit(v.y)
    return {
        **{f.__name__: f(v.y) for f in (special.erf, special.erfc, special.log_ndtr, special.i0e)},
        **{f.__name__: f(v.y) for f in (jnp.arcsinh, jnp.arctan, jnp.sinh, jax.nn.softplus)},
        **{f.__name__: f(positive) for f in (special.gammaln, special.digamma)},
        **{f.__name__: f(unit) for f in (special.erfinv, special.logit, jnp.arccos)},
        "student": jax.grad(lambda s: stats.t.logpdf(v.y, 3 + s**2).sum())(v.s),
        "logsumexp": jax.value_and_grad(special.logsumexp)(2 * v.y + v.s),
    }


def reductions(v):
    arrays = {"x": v.x, "y": v.y, "tall": v.tall * v.s, "cube": v.cube}
    return {
        **{
            f"{f.__name__} {k}": f(x)
            for f in (jnp.sum, jnp.max, jnp.argmin)
            for k, x in arrays.items()
        },
        "axes": [(v.wide * v.s).sum(0), (v.square * v.s).sum(1), v.cube.min((0, 2)), v.cube.sum(1)],
        "others": [v.z.prod(), (v.y > 1).any(), (v.y > -2).all(), (v.y > 0).sum(), v.a.max()],
        "argmax": [
            v.cube.argmax(1),
            v.a.argmax(),
            lax.reduce(v.p, np.int32(5), lax.bitwise_xor, [0]),
        ],
        "gradient of max": jax.grad(lambda y: (jnp.exp(y) * v.s + 1).max())(v.y),
        "running": [
            v.x.cumsum(),
            v.y.cumsum(),
            lax.cummax(v.cube, 1, reverse=True),
            v.m.cumprod(1),
        ],
        "sorted": [jnp.sort(v.x), jnp.argsort(v.z.round()), lax.top_k(v.y, 2), jnp.sort(v.cube, 1)],
        "empty": [v.y[:0].sum(), v.y[:0], jnp.zeros((3, 0)) @ v.x[:0]],
    }


def rearranging(v):
    zero = jnp.zeros((), v.s.dtype)
    return {
        "slices": [v.y[3:60:2], v.y[::-1], v.y[5], v.cube[1, 2:, ::2], jnp.diff(jnp.exp(v.y))],
        "reshapes": [
            v.y.reshape(7, 10).T,
            v.cube.reshape(10, 19),
            v.cube.transpose(2, 0, 1).ravel(),
        ],
        "joins": [
            jnp.concatenate([v.x, v.y, v.x[:0], v.z]),
            jnp.stack([v.y, -v.y], 1),
            jnp.roll(v.y, v.i),
        ],
        "pads": [
            lax.pad(x, v.s, [p]) for x in (v.x, v.y) for p in ((2, 1, 0), (-1, 3, 2), (4, -2, 1))
        ],
        "pad of a matrix": lax.pad(v.cube, zero, [(1, 0, 0), (0, 0, 0), (0, 14, 1)]),
        "broadcasts": [v.x[:, None] * v.y, jnp.exp(v.z)[:, None] + v.z, jnp.tril(v.big)],
        "dynamic": [lax.dynamic_slice(x, [v.i], [k]) for x, k in ((v.x, 2), (v.y, 1), (v.y, 30))],
        "updates": [
            lax.dynamic_update_slice(x, u, [v.i])
            for x, u in ((v.x, v.x[1:]), (v.y, v.z), (v.y, v.y[9:]))
        ],
        "table": [
            np.arange(50.0)[::-1] ** 2 * v.s,
            jnp.asarray(np.array([True, False, True]))[v.few],
        ],
    }


def indexing(v):
    return {
        "gathers": [
            v.x[v.few],
            v.y[v.few],
            v.z[v.groups],
            v.x[v.groups],
            v.tall[v.few],
            v.big[v.few, v.i],
        ],
        "filled": [v.z.at[v.groups].get(mode="fill"), v.y[jnp.arange(20) * 2 + 1]],
        "along": [jnp.take_along_axis(v.tall, v.groups[:, None] % 3, 1), jnp.diag(v.big)],
        "batched": jax.vmap(lambda row, i: (row[i], row.at[i].add(v.s)))(v.tall.T, v.few),
        "set": [
            v.x.at[v.i].set(7),
            v.y.at[v.i].set(7),
            v.big.at[v.i].set(v.y[:7]),
            v.y.at[5:40].set(1),
        ],
        "add": [v.x.at[v.few].add(v.x), v.z.at[v.groups].add(v.y), v.x.at[v.groups].add(v.y)],
        "add rows": [v.m.at[v.groups].add(v.tall), v.square.at[v.few].add(v.z)],
        "others": [v.z.at[v.groups].max(v.y), v.y.at[v.few].multiply(2, mode="clip")],
        "window": jax.grad(
            lambda y: jax.vmap(lambda i: lax.dynamic_slice(y, [i], [4]))(v.few).sum()
        )(v.y),
    }


def linear_algebra(v):
    def spread(m):
        return m @ m.mT + m.shape[-1] * jnp.eye(m.shape[-2])

    def gaussian(m):
        return stats.multivariate_normal.logpdf(v.y[:7], v.z[:7], spread(m))

    a = v.big + 5 * jnp.eye(7)
    return {
        "products": [v.x @ v.x, v.m @ v.x, v.y @ v.y, v.tall @ v.x, v.y @ v.tall, v.m @ v.m],
        "long": [v.square @ v.z, v.z @ v.square, v.wide.T @ jnp.tanh(v.wide @ v.z[:20]) / 9],
        "matrices": [
            v.big @ v.big @ v.big / 9,
            jnp.einsum("bij,bik->bjk", v.cube, v.cube),
            v.p @ v.q,
        ],
        "cholesky": [
            jnp.linalg.cholesky(x)
            for x in (spread(v.m), spread(v.cube.mT), spread(v.cube[0] * v.s), v.big, v.m)
        ],
        "solves": [
            linalg.solve_triangular(a, v.y[:7], lower=True),
            linalg.solve_triangular(a, v.big, trans=1),
            linalg.solve_triangular(v.m + 5 * jnp.eye(3), v.tall.T),
            lax.linalg.triangular_solve(a / 5, v.y[:14].reshape(2, 7), unit_diagonal=True),
            linalg.solve_triangular(v.square + 30 * jnp.eye(37), v.z, lower=True, trans=1),
        ],
        "lu": [jnp.linalg.solve(a, v.y[:7]), jnp.linalg.slogdet(v.m)[1]],
        "gaussian": jax.value_and_grad(gaussian)(v.big),
    }


def control_flow(v):
    def filtered(s):
        def step(h, y):
            h = jnp.tanh(s * h + y * v.x)
            return h, h[0] * y

        last, path = lax.scan(step, v.x, v.y)
        return last.sum() + (path**2).sum()

    def swap(_, pair):
        return pair[1] + 0, pair[0].at[v.i].add(1)

    def sweep(k, y):  # The old array is read after the new one is made.
        new = y.at[k].add(y[k - 1])
        return jnp.where(new.sum() > y.sum(), new, y / 2)

    def keep_rows(k, state):
        rows, z = state
        rows = lax.cond(k % 2 == 0, lambda: rows.at[k // 2].set(z), lambda: rows)
        return rows, jnp.sin(z) + rows[k // 3]

    def only_in_branches():
        s, y = lax.fori_loop(0, 3, lambda k, x: (x[0] + x[1][k], x[1] * 2), (v.s, jnp.cos(v.y)))
        first = lax.cond(v.tall[0, 0] > 0, lambda: y.at[0].set(s), lambda: -v.y)
        return s, first, lax.cond(v.tall[0, 0] > 0, lambda: y + first, lambda: v.y)

    doubled = jax.custom_jvp(jnp.sin)
    doubled.defjvp(lambda x, dx: (jnp.sin(x[0]), 2 * dx[0]))
    return {
        "scan": jax.value_and_grad(filtered)(v.s / 4),
        "backward": lax.scan(lambda z, x: (z[::-1] * x, z), v.z, v.x, reverse=True),
        "never": lax.fori_loop(0, v.i % 3, lambda k, x: x * 2, v.x),
        "swaps": [
            lax.fori_loop(0, 3, swap, (v.y, -v.y)),
            lax.fori_loop(0, 3, lambda _, p: p[::-1], (v.s, v.x[0])),
        ],
        "same start": lax.fori_loop(0, 3, swap, (jnp.exp(v.y),) * 2),
        "sweep": lax.fori_loop(0, 20, sweep, v.y),
        "rows": lax.fori_loop(0, 7, keep_rows, (jnp.zeros((4, 37), v.s.dtype), v.z)),
        "only in a branch": only_in_branches(),
        "custom": jax.grad(lambda s: jax.checkpoint(doubled)(s * v.y).sum())(v.s),
    }


def parting_ways(v):
    """What chains cannot do while they share a vector."""
    branches = [lambda y: (y, v.s), lambda y: (-y, y.sum()), lambda y: (y * y, y[3])]
    return {
        "switch": lax.switch(v.i, branches, v.y),
        "while": lax.while_loop(lambda y: abs(y).max() > 0.3, lambda y: y / 2, v.y),
        "long": jnp.cos(jnp.arange(9001) * 1e-4 * v.s).mean(),
    }


def random_numbers(v):
    key, dtype = jax.random.wrap_key_data(v.key), v.s.dtype
    return {
        "normal": jax.random.normal(key, (40,), dtype),
        "integer": jax.random.randint(key, (), 0, 1000, np.int32),
        "gamma": jax.random.gamma(key, abs(v.x) + 0.5),
        "poisson": jax.random.poisson(key, 12 * abs(v.s), dtype=np.int32),
        "key": jax.random.fold_in(key, 3),
    }


FAMILIES = {
    family.__name__: lambda shared, own, family=family: family(SimpleNamespace(**shared, **own))
    for family in (
        *(elementwise, integers, special_functions, reductions, rearranging, indexing),
        *(linear_algebra, control_flow, parting_ways, random_numbers),
    )
}
