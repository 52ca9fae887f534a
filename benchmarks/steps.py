"""Trials whose work is steps: the same sampler, recording the same draws, in either library."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm
from benchmarks.effective import ahead_of_time, sample
from benchmarks.job import Row, Trial

Size = tuple[int, int, int]  # chains, draws, thin
KEY_TYPES = ("threefry2x32", "philox4x32")
PUMP_WARMUP = 100


def _banana(x: jax.Array) -> jax.Array:
    return -(x[0] ** 2) / 8 - (x[1] - x[0] ** 2 / 4) ** 2 / 2


def _schools(x: jax.Array) -> jax.Array:
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    mu, log_tau, eta = x[0], x[1], x[2:]
    tau = jnp.exp(log_tau)
    prior = -(mu**2) / 50 + log_tau - jnp.log1p(tau**2 / 25) - (eta**2).sum() / 2
    return prior - (((y - mu - tau * eta) / sigma) ** 2).sum() / 2


def _gaussian(x: jax.Array) -> jax.Array:
    return -(x**2).sum() / 2


WALKS = {"2-d": (_banana, 2), "10-d": (_schools, 10), "50-d": (_gaussian, 50)}


def walk_by_sample(model: str, engine: str, sizes: list[Size]) -> list[Trial]:
    logdensity, start, scale = _walk(model)
    return [
        _through_sample(size, logdensity, start, jm.Metropolis(scale), warmup=0, engine=engine)
        for size in sizes
    ]


def walk_by_kernel(model: str, sizes: list[Size]) -> list[Trial]:
    logdensity, start, scale = _walk(model)
    kernel = jm.kernel(logdensity, jm.Metropolis(scale))
    return _in_own_loop(kernel, kernel.init(start), lambda state: state.position, sizes)


def walk_by_blackjax(model: str, sizes: list[Size]) -> list[Trial]:
    from blackjax import additive_step_random_walk

    logdensity, start, scale = _walk(model)
    walk = additive_step_random_walk.normal_random_walk(logdensity, scale)
    return _in_own_loop(
        lambda key, state: walk.step(key, state)[0], walk.init(start), lambda s: s.position, sizes
    )


def quick_start() -> list[Trial]:
    """The quick start's own call."""
    from examples.pump_failures import main

    def run(_: int) -> Any:
        return jax.block_until_ready(main())

    return [Trial(run, lambda result: {"work": 1, "ok": bool(result.ok)}, 1)]


def pumps_by_sample(engine: str, sizes: list[Size]) -> list[Trial]:
    from examples.pump_failures import init, logdensity, sampler, support

    options: Row = {"support": support, "warmup": PUMP_WARMUP, "engine": engine}
    return [_through_sample(size, logdensity, init, sampler, **options) for size in sizes]


def pumps_by_blackjax(sizes: list[Size]) -> list[Trial]:
    """Conjugate draws of the rates and beta, then a random-walk step of log alpha."""
    from blackjax import additive_step_random_walk

    hours = jnp.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])
    failures = jnp.array([5.0, 1, 5, 14, 3, 19, 1, 1, 4, 22])

    def step(key: jax.Array, state: tuple) -> tuple:
        log_alpha, beta, _ = state
        alpha, keys = jnp.exp(log_alpha), jax.random.split(key, 3)
        rates = jax.random.gamma(keys[0], alpha + failures) / (beta + hours)
        beta = jax.random.gamma(keys[1], 0.1 + len(hours) * alpha) / (1 + rates.sum())

        def conditional(u: jax.Array) -> jax.Array:
            return u - jnp.exp(u) + stats.gamma.logpdf(rates, jnp.exp(u), scale=1 / beta).sum()

        walk = additive_step_random_walk.normal_random_walk(conditional, 0.7)
        return walk.step(keys[2], walk.init(log_alpha))[0].position, beta, rates

    start = jnp.zeros(()), jnp.ones(()), jnp.ones(len(hours))
    return _in_own_loop(step, start, lambda state: state, sizes)


def checked_sample(sampler: str, chains: int, draws: int) -> list[Trial]:
    """A whole `jm.sample` call on the 10-d target, to set the diagnostics' cost against."""
    logdensity, start, _ = _walk("10-d")
    chosen = None if sampler == "default" else getattr(jm, sampler)()

    def run(seed: int) -> Any:
        return sample(seed, logdensity, start, chosen, chains=chains, draws=draws)

    return [Trial(run, lambda _: {"work": 1}, 1)]


def diagnostics(chains: int, draws: int) -> list[Trial]:
    """The diagnostics alone, on ten autocorrelated quantities."""
    x = np.random.default_rng(0).standard_normal((draws, chains, 10), np.float32)
    for t in range(1, draws):
        x[t] += 0.9 * x[t - 1]
    values = jnp.asarray(x.swapaxes(0, 1))

    def run(_: int) -> Any:
        return jax.block_until_ready(jm.diagnostics.statistics(values))

    return [Trial(run, lambda _: {"work": 1}, 1)]


def _walk(name: str) -> tuple[Callable, jax.Array, float]:
    logdensity, size = WALKS[name]
    return logdensity, jnp.zeros(size), 2.4 / size**0.5


def _through_sample(size: Size, *arguments: Any, warmup: int, **options: Any) -> Trial:
    chains, draws, thin = size
    steps = chains * (warmup + draws * thin)

    def run(seed: int) -> Any:
        return sample(
            seed, *arguments, chains=chains, warmup=warmup, draws=draws, thin=thin, **options
        )

    def score(result: Any) -> Row:
        return {"work": steps, "ran_on": str(result.engine)}

    return Trial(run, score, steps, {"chains": chains})


def _in_own_loop(step: Callable, start: Any, record: Callable, sizes: list[Size]) -> list[Trial]:
    """A scan over a vmap of `step`, at each size and with each type of key."""

    def program(chains: int, draws: int, thin: int, key: jax.Array) -> Any:
        def advance(states: Any, key: jax.Array) -> tuple[Any, None]:
            return jax.vmap(step)(jax.random.split(key, chains), states), None

        def draw(states: Any, key: jax.Array) -> tuple[Any, Any]:
            states, _ = jax.lax.scan(advance, states, jax.random.split(key, thin))
            return states, record(states)

        states = jax.vmap(lambda: start, axis_size=chains)()
        return jax.lax.scan(draw, states, jax.random.split(key, draws))[1]

    def trial(size: Size, key_type: str) -> Trial:
        run, compile = ahead_of_time(partial(program, *size), key_type)
        steps, label = int(np.prod(size)), {"chains": size[0], "sampler": key_type}
        return Trial(run, lambda _: {"work": steps}, steps, label, compile)

    return [trial(size, key_type) for size in sizes for key_type in KEY_TYPES]
