"""One case or more for every sampler: a skewed, off-centre target with exact draws."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm
from examples.barker import Barker
from jmcmc.core.adapter import missing
from jmcmc.samplers.integer_walk import IntegerWalk
from jmcmc.samplers.pairs import Pairs

WEIGHTS = np.array([0.2, 0.5, 0.3], np.float32)


class Model(NamedTuple):
    logdensity: Callable
    exact: Callable
    support: Any


def gamma_three(key):
    return jax.random.exponential(key, (3,)).sum()


def smooth_logdensity(p):
    """a ~ Gamma(3, 1), and b ~ N(a, 1) twice."""
    return 2 * jnp.log(p["a"]) - p["a"] - ((p["b"] - p["a"]) ** 2).sum() / 2


def smooth_exact(key):
    first, second = jax.random.split(key)
    a = gamma_three(first)
    return {"a": a, "b": a + jax.random.normal(second, (2,))}


def mixed_logdensity(p):
    """k is 5, 6 or 7, and x ~ N(k / 2, 1)."""
    return jnp.log(jnp.asarray(WEIGHTS))[p["k"] - 5] - (p["x"] - p["k"] / 2) ** 2 / 2


def mixed_exact(key):
    first, second = jax.random.split(key)
    k = 5 + jax.random.categorical(first, np.log(WEIGHTS))
    return {"k": k, "x": k / 2 + jax.random.normal(second)}


def funnel_logdensity(p):
    """Its curvature varies so much that HMC refines most of its trajectories."""
    return stats.norm.logpdf(p[0], 1, 1.5) + stats.norm.logpdf(p[1], 2, jnp.exp(p[0] - 1))


def funnel_exact(key):
    z = jax.random.normal(key, (2,))
    return jnp.stack([1 + 1.5 * z[0], 2 + jnp.exp(1.5 * z[0]) * z[1]])


def shares_exact(key):
    clocks = jax.random.exponential(key, (6,))
    return jnp.stack([clocks[0], clocks[1:3].sum(), clocks[3:].sum()]) / clocks.sum()


ISING = jm.spins.Ising(jm.spins.lattice((2, 3), periodic=False), beta=0.6, field=0.3)
ALL_SPINS = np.array(list(itertools.product([-1, 1], repeat=6)), np.int8).reshape(-1, 2, 3)


ORDERS = np.array(list(itertools.permutations(range(4))), np.int32)
STEPS = np.log(np.array([[0.8, 0.2], [0.4, 0.6]], np.float32))
PATHS = np.array(list(itertools.product([0, 1], repeat=8)), np.int32)


def order_logdensity(x):
    return x @ jnp.array([0.5, 0.0, -0.3, 0.1]) + (x[0] + 1 == x[2])


def path_logdensity(z):
    return jnp.asarray(STEPS)[z[:-1], z[1:]].sum() + z @ jnp.linspace(-1, 2, 8)


def counts_logdensity(n):
    """Four pairs: a ~ Poisson(3), and b - a ~ Poisson(2)."""
    return (stats.poisson.logpmf(n[:4], 3.0) + stats.poisson.logpmf(n[4:] - n[:4], 2.0)).sum()


def counts_exact(key):
    return jax.random.poisson(key, np.array([[3.0], [2.0]]), (2, 4)).cumsum(0).ravel()


def split_logdensity(n):
    """Three counts with upper bounds, whose sum is 6 or 7."""
    is_allowed = (n.sum() == 6) | (n.sum() == 7)
    return jnp.where(is_allowed, stats.poisson.logpmf(n, np.array([0.7, 2, 5])).sum(), -np.inf)


def listed(logdensity, positions, support):
    """A model that is small enough to be drawn from by weighing all its positions."""

    def exact(key):
        return jnp.asarray(positions)[jax.random.categorical(key, jax.vmap(logdensity)(positions))]

    return Model(logdensity, exact, support)


COUNTS = Model(counts_logdensity, counts_exact, jm.integer(0))
SPLIT = listed(
    split_logdensity, np.array(list(np.ndindex(4, 8, 6)), np.int32), jm.integer(0, [3, 7, 5])
)
ORDER = listed(order_logdensity, ORDERS, jm.permutation)
PATH = listed(path_logdensity, PATHS, jm.integer(0, 1))
SPINS = listed(ISING, ALL_SPINS, None)
GAMMA = Model(lambda x: 2 * jnp.log(x) - x, gamma_three, jm.positive)
SMOOTH = Model(smooth_logdensity, smooth_exact, {"a": jm.positive})
MIXED = Model(mixed_logdensity, mixed_exact, {"k": jm.integer(5, 7)})
FUNNEL = Model(funnel_logdensity, funnel_exact, None)
SHARES = Model(lambda x: jnp.log(x[1]) + 2 * jnp.log(x[2]), shares_exact, jm.simplex)


def scale_up(key, x):
    return x * jnp.exp(0.5 * jax.random.normal(key))


def scale_up_density(to, given):
    return stats.norm.logpdf(jnp.log(to / given), 0, 0.5) - jnp.log(to)


def shift(key, x):
    return x + 2 * jax.random.normal(key)


def shift_with_ratio(key, x):
    new = shift(key, x)
    return new, 2 * jnp.log(new / x) - (new - x)


def draw_b(key, p):
    return p["a"] + jax.random.normal(key, (2,))


class Reflect(jm.Sampler):
    """A user's own sampler: a uniform step, reflected at zero."""

    width: float

    def step(self, key, target, state):
        move_key, accept_key = jax.random.split(key)
        x = state.position
        new = abs(x + self.width * jax.random.uniform(move_key, (), x.dtype, -1, 1))
        position, logdensity = target.evaluate(new.astype(x.dtype), x)
        return jm.accept(accept_key, state, state.replace(position=position, logdensity=logdensity))


@functools.cache
def tuned(sampler, dtype):
    init = {"a": dtype(1), "b": np.zeros(2, dtype)}
    kernel, _ = jm.warmup(
        jax.random.key(0), SMOOTH.logdensity, init, sampler, support=SMOOTH.support, engine="scan"
    )
    return kernel.sampler


class Case(NamedTuple):
    """`evaluations` of the density in a step, or `None` if that is `info.steps`."""

    model: Model
    sampler: jm.Sampler
    evaluations: int | None

    def ready(self, dtype=np.float32):
        return tuned(self.sampler, dtype) if missing(self.sampler) else self.sampler


CASES = {
    "Metropolis": Case(SMOOTH, jm.Metropolis({"a": 0.4, "b": 1.0}), 1),
    "Metropolis, discrete": Case(MIXED, jm.Metropolis(1.0), 1),
    "Metropolis, own proposal": Case(GAMMA, jm.Metropolis(propose=shift), 1),
    "MetropolisHastings": Case(GAMMA, jm.MetropolisHastings(scale_up, scale_up_density), 1),
    "Independence": Case(
        GAMMA, jm.Independence(lambda key: 4 * jax.random.exponential(key), lambda x: -x / 4), 1
    ),
    "RatioMetropolis": Case(GAMMA, jm.RatioMetropolis(shift_with_ratio), 1),
    "Slice": Case(SMOOTH, jm.Slice(1.0), None),
    "EllipticalSlice": Case(SMOOTH, jm.EllipticalSlice(1.0, np.eye(3) + 1), None),
    "MALA": Case(SMOOTH, jm.MALA(0.3), 1),
    "HMC": Case(SMOOTH, jm.HMC(0.2, 5), 5),
    "HMC, refined": Case(FUNNEL, jm.HMC(1.0).replace(length=np.float32(3)), None),
    "NUTS": Case(SMOOTH, jm.NUTS(0.5, metric=[0.2, 2.0, 2.0]), None),
    "Gibbs with Conditional": Case(
        SMOOTH, jm.Gibbs({"a": jm.Metropolis(0.5), "b": jm.Conditional(draw_b)}), 2
    ),
    "Gibbs with Enumerate, shuffled": Case(
        MIXED, jm.Gibbs({"k": jm.Enumerate(), "x": jm.HMC(0.7, 2)}, order="random"), 5
    ),
    "Enumerate, by colours": Case(PATH, jm.Enumerate(), 8),
    "IntegerWalk": Case(COUNTS, IntegerWalk(np.full(8, 0.7, np.float32)), 41),
    "Pairs": Case(SPLIT, Pairs(np.zeros((1, 3), np.int32), np.float32([[1, 1.5, 1]] * 2)), None),
    "Permute": Case(ORDER, jm.Permute(), 4),
    "Gibbs by coordinate, shuffled": Case(SMOOTH, jm.Gibbs(jm.Metropolis(1.0), "random"), 3),
    "Gibbs by coordinate, simplex": Case(SHARES, jm.Gibbs(jm.Metropolis(1.5)), 2),
    "Cycle": Case(SMOOTH, jm.Cycle(jm.Metropolis(0.3), jm.MALA(0.3), times=2), 6),
    "Mixture": Case(
        SMOOTH,
        jm.Mixture(jm.Metropolis(0.1), jm.Gibbs({("a", "b"): jm.Metropolis(0.6)}), weights=[1, 3]),
        1,
    ),
    "FittedMetropolis": Case(SMOOTH, jm.FittedMetropolis(), 1),
    # Hot rungs start as copies of the cold one, which is their own law only with this reference.
    "Tempered": Case(
        GAMMA,
        jm.Tempered(
            jm.Metropolis(1.0),
            [1, 0.5, 0],
            (gamma_three, lambda x: stats.gamma.logpdf(x, 3)),
            scans=1,
        ),
        5,
    ),
    "Chromatic": Case(SPINS, jm.Chromatic(), 0),
    "Chromatic, Metropolis' rule": Case(SPINS, jm.Chromatic("metropolis"), 0),
    "SwendsenWang": Case(SPINS, jm.SwendsenWang(), 0),
    "a subclass": Case(GAMMA, Reflect(3.0), 1),
    "a subclass of Unconstrained": Case(SMOOTH, Barker(0.7), 3),
}
