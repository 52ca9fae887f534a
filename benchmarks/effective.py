"""Trials whose work is effective draws: jmcmc and the JAX peers on a posterior."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np

import jmcmc as jm
from benchmarks import peers, scoring, synthetic
from benchmarks.job import Row, Trial
from benchmarks.models import NAMES, Model, Position
from benchmarks.unconstrain import unconstrain


def sample(seed: int, *arguments: Any, **options: Any) -> Any:
    """`jm.sample`, waited for. Its doubts are read from `ok`."""
    with warnings.catch_warnings(action="ignore", category=jm.SamplingWarning):
        return jax.block_until_ready(jm.sample(jax.random.key(seed), *arguments, **options))


def verdict(result: Any) -> Row:
    return {"ok": bool(result.ok), "ran_on": str(result.engine), "problems": str(result.problems)}


def ahead_of_time(
    program: Callable[[jax.Array], Any], impl: str = "threefry2x32"
) -> tuple[Callable[[int], Any], Callable[[], Any]]:
    """A trial's `run` and `compile`, for a program that takes a key."""
    compiled = cache(lambda: jax.jit(program).lower(jax.random.key(0, impl=impl)).compile())
    return lambda seed: jax.block_until_ready(compiled()(jax.random.key(seed, impl=impl))), compiled


def ours(model: str, sampler: str, engine: str, chains: int, draws: int) -> list[Trial]:
    """The plain call, with the default sampler or the one named."""
    target = _load(model)
    chosen = None if sampler == "default" else getattr(jm, sampler)()
    options = {"support": target.support, "chains": chains, "draws": draws, "engine": engine}

    def run(seed: int) -> Any:
        return sample(seed, target.logdensity, target.init, chosen, **options)

    def score(result: Any) -> Row:
        return _score(model, target, result.draws) | verdict(result)

    return [Trial(run, score, chains * draws)]


def peer(
    model: str, sampler: str, layout: str, chains: int, warmup: int, draws: int
) -> list[Trial]:
    """`sampler` is "library metric". `layout` is "vmap", or "threads" for a chain to a core."""
    target = _load(model)
    # TF32 products are too coarse for an accept ratio. A CPU has none, and "highest" slows it.
    if jax.default_backend() == "gpu":
        jax.config.update("jax_default_matmul_precision", "highest")

    def score(positions: Position) -> Row:
        return _score(model, target, positions)

    if layout == "vmap":
        run, compile = ahead_of_time(_vectorised(target, sampler, chains, warmup, draws))
        return [Trial(run, score, chains * draws, compile=compile)]

    run_chain, compile = ahead_of_time(_one_chain(target, sampler, warmup, draws))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def run_threads(seed: int) -> Position:
        each = pool.map(run_chain, range(seed * chains, (seed + 1) * chains))
        return jax.tree.map(lambda *leaves: np.stack(leaves), *each)

    return [Trial(run_threads, score, chains * draws, compile=compile)]


def datasets(sampler: str, count: int, chains: int, warmup: int | None, draws: int) -> list[Trial]:
    """Many small regressions under one `vmap`. The work is the ESS summed over the right ones."""
    xs, ys = synthetic.small_datasets(count)

    def fit(key: jax.Array, x: jax.Array, y: jax.Array) -> tuple[Position, Any]:
        model = synthetic.small_regression(x, y)
        if warmup is not None:
            return _vectorised(model, sampler, chains, warmup, draws)(key), None
        result = jm.sample(
            key, model.logdensity, model.init, support=model.support, chains=chains, draws=draws
        )
        return result.draws, result.ok

    def score(output: tuple[Position, Any]) -> Row:
        positions, ok = jax.device_get(output)
        rows = []
        for index, (x, y) in enumerate(zip(*jax.device_get((xs, ys)), strict=True)):
            known = synthetic.solved_regression(x, y)
            one = {name: leaf[index] for name, leaf in positions.items()}
            rows.append(scoring.score(one, chains, known.mean, known.sd, many=True))
        right = [row["work"] for row in rows if row["right"]]
        flagged = {} if ok is None else {"ok_sets": int(ok.sum())}
        return {"work": sum(right), "right_sets": len(right)} | flagged

    run, compile = ahead_of_time(lambda key: jax.vmap(fit)(jax.random.split(key, count), xs, ys))
    return [Trial(run, score, count * chains * draws, compile=compile)]


def _load(name: str) -> Model:
    model = synthetic.model(name)
    jax.config.update("jax_enable_x64", model.float64)  # for this process and all its threads
    return model


def _one_chain(model: Model, sampler: str, warmup: int, draws: int) -> Callable:
    library, metric = sampler.split()

    def program(key: jax.Array) -> Position:
        target = unconstrain(model)
        return jax.vmap(target.position)(peers.NUTS[library](key, target, metric, warmup, draws))

    return program


def _vectorised(model: Model, sampler: str, chains: int, warmup: int, draws: int) -> Callable:
    def program(key: jax.Array) -> Position:
        if sampler != "blackjax chees":
            return jax.vmap(_one_chain(model, sampler, warmup, draws))(
                jax.random.split(key, chains)
            )
        target = unconstrain(model)
        vectors = peers.blackjax_chees(key, target, chains, warmup, draws)
        return jax.vmap(jax.vmap(target.position))(vectors)

    return program


def _score(name: str, model: Model, draws: Position) -> Row:
    chains = len(next(iter(draws.values())))
    count = scoring.chains_to_score(sum(map(np.size, model.init.values())))
    scored = {leaf: np.asarray(value[:count]) for leaf, value in draws.items()}
    with jax.default_device(jax.devices("cpu")[0]):  # Another job may be timing on the GPU.
        reported = jax.device_get(model.reported(scored))
    many = name not in (*NAMES, *synthetic.HARD)
    return scoring.score(reported, chains, model.mean, model.sd, many)
