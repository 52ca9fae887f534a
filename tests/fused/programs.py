"""Grow a random program from a seed."""

import jax.numpy as jnp
import numpy as np
from jax import lax

# On both sides of the lengths up to which axes are unrolled. Equal ones share indices.
EXTENTS = (1, 2, 5, 5, 16, 17, 17, 33, 40)


class Program:
    """Grows a pool of matrices. Each move keeps values near 1, so that errors stay small."""

    def __init__(self, seed, pool, position, turn, depth=0):
        """`position` is a run-time index, and `turn` steers loops and branches."""
        self.rng, self.pool, self.position = np.random.default_rng(seed), list(pool), position
        self.moves = [self.mix, self.normalise, self.product, self.cut, self.join, self.patch]
        self.moves += [self.look_up, self.scatter, self.running, self.rearrange]
        self.moves += [self.loop, self.branch] * (2 - depth)
        self.turn, self.depth = turn, depth

    def grow(self, count):
        for _ in range(count):
            new = self.choose(self.moves)(self.choose(self.pool[-4:]))
            self.pool.append(new)
        return self.pool[-count:]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def other(self, *shape):
        x = self.choose(self.pool)
        return x if x.shape == shape else jnp.resize(x, shape)

    def indices(self, count, extent):
        return self.rng.integers(-2, extent + 2, count).astype(np.int32) + self.position

    def inner(self, seed, *values):
        pool = [*self.pool, *values]
        return type(self)(seed, pool, self.position, self.turn, self.depth + 1).grow(2)[-1]

    def trips(self):
        return 2 + self.turn % 2

    def mix(self, x):
        combine = self.choose([jnp.add, jnp.multiply, jnp.maximum, jnp.logaddexp])
        return jnp.tanh(combine(x, self.other(self.choose([1, len(x)]), x.shape[1])))

    def normalise(self, x):
        summary = self.choose([jnp.mean, jnp.max, jnp.std])
        return x - summary(x, self.choose([0, 1, None]), keepdims=True) / 2

    def product(self, x):
        return (
            jnp.dot(x, self.other(x.shape[1], self.choose(EXTENTS)), precision="highest")
            / x.shape[1]
        )

    def cut(self, x):
        rows = self.rng.integers(1, len(x) + 1)
        return lax.dynamic_slice_in_dim(x, self.position, rows)[:, :: self.choose([1, 2, -1])]

    def join(self, x):
        return jnp.concatenate([x[:20], self.other(self.choose(EXTENTS), x.shape[1])])

    def patch(self, x):
        part = self.other(*(self.rng.integers(1, n + 1) for n in x.shape))
        return lax.dynamic_update_slice(x, part, [self.position, self.position // 2])

    def look_up(self, x):
        return x[self.indices(self.choose(EXTENTS), len(x))]

    def scatter(self, x):
        count = self.choose(EXTENTS)
        return jnp.tanh(
            x.at[self.indices(count, len(x))].add(self.other(count, x.shape[1]) / count)
        )

    def running(self, x):
        return jnp.cumsum(x, 0) / len(x)

    def rearrange(self, x):
        return self.choose([x.T, x.reshape(x.shape[::-1])])

    def loop(self, x):
        seed, y = self.rng.integers(1000), self.other(*x.shape)

        def body(k, pair):
            return pair[1].at[k].set(0.5), jnp.resize(self.inner(seed, *pair), x.shape)

        first, second = lax.fori_loop(0, self.trips(), body, (x, y))
        self.pool.append(first)
        return second

    def branch(self, x):
        seed = self.rng.integers(1000)
        return lax.cond(self.turn > 1, lambda: jnp.resize(self.inner(seed, x), x.shape), lambda: x)
