"""Short random programs with gradients, ties and comparisons, several to a kernel.

    python -m tests.fused.fuzz 0 1000    # batches 0 to 999, which are 5,000 programs

Each program is held to plain JAX, or to an identity that is exact in floating point.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmcmc.engines.fused import algorithms, emit, sums, tensor, translate
from jmcmc.tracing.scans import stable_scan
from tests.fused.machines import one_step, run_fused
from tests.fused.programs import Program

BATCH, CHAINS = 5, 2  # The C++ compiler's time grows faster than a kernel's length.
MACHINES = ("host", "host", "packed", "emulated-4", "host", "host", "host", "emulated-64")


def around(*thresholds):
    return [n for threshold in thresholds for n in (threshold - 1, threshold, threshold + 1)]


# 4 is where a tensor gets costly and a scatter loops. Vectors hold 4, 8 or 16 numbers.
SHORT = [1, 1, 2, *around(4, 8, tensor.SMALL, tensor.WIDE)]
LONG = around(emit._LONGEST_COPY, sums.LONGEST_PLAIN, algorithms.LONGEST_SORT)
LONGEST = around(tensor.LONGEST_SUM // 8, emit._LONGEST_UNSTOPPABLE, tensor.LONGEST_SUM)
FUNCTIONS = (jnp.tanh, jnp.exp, jnp.expm1, jnp.sin, jax.nn.sigmoid, jax.nn.softplus, jnp.square)


class Short(Program):
    """A program that can be differentiated."""

    def __init__(self, *args):
        super().__init__(*args)
        self.moves = [move for move in self.moves if move not in (self.loop, self.branch)]
        self.moves += [self.function, self.quotient, self.line] * 3 + [self.row_sums]
        if not self.depth:
            self.moves += [self.choose([self.loop, self.branch, self.recurrence, self.tall])]

    def trips(self):
        return 2

    def normalise(self, x):
        summary = self.choose([jnp.mean, jnp.max, jnp.min])
        return x - summary(x, self.choose([0, 1, None]), keepdims=True) / 2

    def function(self, x):
        return self.choose(FUNCTIONS)(x / 2)

    def quotient(self, x):
        return x / (1.3 + self.pool[0][0, 0] ** 2)

    def line(self, x):
        return 0.3 * x + self.pool[0][0, 0] * 0.7

    def row_sums(self, x):
        return (x * x[:1] / 3).mean(1, keepdims=True)

    def recurrence(self, x):
        def step(state, value):
            state = 0.6 * state + 0.3 * value
            return state, state

        return lax.scan(step, x[0, 0], x[:, 0])[1][:, None]

    def tall(self, x):
        for _ in range(self.choose([0, 0, translate.TALLEST // 2 + 1])):
            x = x * 0.99 + 0.01
        return x


# What a program does with the function `f` that it has grown. It gives what JAX must agree with,
# and what must be true.


def values(f, x, rng):
    return f(x), []


def gradient(f, x, rng):
    summary = rng.choice([jnp.mean, jnp.max])
    axis = rng.choice([0, 1])
    return jax.value_and_grad(lambda x: (summary(f(x), axis) ** 2).sum())(x), []


def extremum(f, x, rng):
    """However ties fall, the derivative of a maximum finds it."""
    axis, pick = rng.choice([0, 1, None]), rng.choice([jnp.max, jnp.min])
    y = f(x)
    slope = jax.grad(lambda y: pick(y, axis).sum())(y)
    return (), [(abs(slope.sum(axis) - 1) < 1e-3).all()]


def itself(f, x, rng):
    y = f(x)
    i, j = (int(rng.integers(n)) for n in y.shape)
    flat = y[:, j]
    truths = [
        lambda: (y == y[i, j])[i, j] & (y == y[i, j]).any(),
        lambda: (y[i] == y).all(1).any(),
        lambda: (y == f(x)).all() & (y.T == f(x).T).all(),
        lambda: flat[flat.argmax()] == flat.max(),
        lambda: (flat == jnp.sort(flat[: algorithms.LONGEST_SORT])[0]).any(),
        lambda: (lax.cummax(flat) == flat.max()).any(),
        lambda: (lax.map(jnp.tanh, flat) == jnp.tanh(flat)).all(),
        lambda: (y.sum(0) == y.sum(0)[j]).any() & (y.sum(1) == y.sum(1).max()).any(),
    ]
    return (), [rng.choice(truths)()]


def sides(f, x, rng):
    t, s = abs(f(x)) + 0.1, 1.1 + x[0, 0] ** 2
    truths = [
        lambda: (1 - t / t.max() >= 0).sum() == t.size,
        lambda: jnp.isfinite(jnp.sqrt(1 - t / t.max()).sum()),
        lambda: jnp.isfinite(jnp.arccos(t.min() / t).sum()),
        lambda: (t * s - t.max() * s).max() == 0,
        lambda: (t * s - (t * s).min() == 0).any(),
        lambda: jnp.floor(t / t.max()).sum() >= 1,
        lambda: (jnp.minimum(t, t.min()) / t.min()).sum() == t.size,
        lambda: jnp.isfinite(jnp.exp(t * s * 1e12 - (t * s * 1e12).max()).sum()),
    ]
    return (), [rng.choice(truths)()]


def ties(f, x, rng):
    """On a grid, where ties are many and every engine has the same ones."""
    y, axis = jnp.round(3 * x), rng.choice([0, 1])
    short = lax.slice_in_dim(y, 0, min(y.shape[axis], algorithms.LONGEST_SORT), axis=axis)
    results = [
        lambda: jax.grad(lambda y: jnp.tanh(y / 4).max(axis).sum())(y),
        lambda: jax.grad(lambda y: (jnp.maximum(y, y[::-1]) * abs(y)).sum())(y),
        lambda: (y.argmax(axis), y.argmin()),
        lambda: jnp.argsort(short, axis),
        lambda: (y.cumsum(axis) >= y.sum(axis, keepdims=True)).sum(axis),
        lambda: jnp.where(y * y >= 3 * y, y, x).mean(axis),
    ]
    return rng.choice(results)(), []


ENDINGS = (values, gradient, gradient, extremum, itself, itself, sides, sides, ties)


def arguments(seed, dtype):
    """A matrix that chains share, and one for each chain."""
    rng = np.random.default_rng([seed, 0])

    def matrix(*leading):
        lengths = rng.choice(np.array([SHORT, LONG, LONGEST], object), p=[0.6, 0.2, 0.2])
        shape = rng.permutation([rng.choice(lengths), rng.choice(SHORT)])
        return rng.normal(size=(*leading, *shape)).astype(dtype)

    return matrix(), matrix(CHAINS)


def program(seed, shared, x, position):
    rng = np.random.default_rng([seed, 1])
    moves = int(rng.integers(1, 4))

    def f(x):
        grown = Short([seed, 2], [shared, x], position, np.int32(3) + (shared[0, 0] > 0), 0)
        for _ in range(moves):
            grown.pool.append(grown.choose(grown.moves)(grown.pool[-1]))
        return grown.pool[-1]

    return rng.choice(ENDINGS)(f, x, rng)


@stable_scan()
def failures(batch):
    """The seeds of this batch whose programs the fused engine gets wrong."""
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    machine, dtype = MACHINES[batch % len(MACHINES)], np.float64 if batch % 5 == 4 else np.float32
    shared, own = zip(*(arguments(seed, dtype) for seed in seeds), strict=True)
    positions = np.int32([0, 3])

    @jax.jit
    def programs(shared, carry):
        return [program(*each, carry[1]) for each in zip(seeds, shared, carry[0], strict=True)]

    def reference(shared, carry):
        return [compared for compared, _ in programs(shared, carry)]

    def agree(actual, expected):
        actual, expected = np.asarray(actual)[:, 0], np.asarray(expected)
        slack = 1000 * np.finfo(dtype).eps * max(1, abs(expected).max())
        if expected.dtype.kind != "f":
            return (actual == expected).all()
        return (abs(actual - expected) <= slack).all()

    def is_right(k, compared, truths):
        if not jax.tree.all(jax.tree.map(agree, compared, expected[k])):
            # XLA, too, can recompute a value and lose its maximum. One operation at a time cannot.
            eager = jax.vmap(functools.partial(program, seeds[k], shared[k]))(own[k], positions)[0]
            if not jax.tree.all(jax.tree.map(agree, compared, eager)):
                return False
        return np.all(truths)

    with jax.enable_x64(dtype == np.float64), jax.default_device(jax.devices("cpu")[0]):
        results = run_fused(machine, one_step(programs, shared, (own, positions)))[1]
        quickly = {"xla_backend_optimization_level": 0}
        plain = jax.jit(jax.vmap(reference, (None, 0)), compiler_options=quickly)
        expected = plain(shared, (own, positions))
        return [seed for k, seed in enumerate(seeds) if not is_right(k, *results[k])]


if __name__ == "__main__":
    wrong = []
    for batch in range(int(sys.argv[1]), int(sys.argv[2])):
        wrong += (found := failures(batch))
        print(f"batch {batch}: {BATCH} programs, wrong: {found}", flush=True)
        if batch % 40 == 39:
            jax.clear_caches()
    sys.exit(bool(wrong))
