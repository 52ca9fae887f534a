"""NumPyro models under jmcmc and under NumPyro's NUTS: python -m benchmarks.numpyro_models

Each side runs in a fresh process, with 4 chains of 1,000 draws. The score is the smallest bulk or
tail ESS per second, warm-up included, as the median over seeds, where a wrong run scores zero.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks import posteriordb, scoring
from benchmarks.job import Row

CHAINS, DRAWS = 4, 1000
Runs = Iterator[tuple[str, Callable[[Any], dict]]]


def jmcmc(model: Callable, data: dict) -> Runs:
    """With the model already read, and reading it on each call, as new data would need."""
    import jmcmc as jm

    def run(key: Any, logdensity: Any, init: Any, support: Any) -> dict:
        result = jm.sample(key, logdensity, init, support=support, keep=logdensity.sites)
        assert result.engine == "fused", result.engine
        return result.draws

    yield "read each time", lambda key: run(key, *jm.from_numpyro(model, data))
    read = jm.from_numpyro(model, data)
    yield "read once", lambda key: run(key, *read)


def _mcmc(model: Callable, dense: bool, warmup: int, chains: int, method: str) -> Any:
    from numpyro.infer import MCMC, NUTS

    options = {"num_chains": chains, "chain_method": method, "progress_bar": False}
    return MCMC(NUTS(model, dense_mass=dense), num_warmup=warmup, num_samples=DRAWS, **options)


def _draws(mcmc: Any, key: Any, data: dict) -> dict:
    mcmc.run(key, data)
    return mcmc.get_samples(group_by_chain=True)


def plain(model: Callable, data: dict) -> Runs:
    """`MCMC.run` as its manual has it, with a device for each chain."""
    import numpyro

    numpyro.set_host_device_count(CHAINS)
    for dense in (False, True):
        mcmc = _mcmc(model, dense, 300, CHAINS, "parallel")
        yield f"{dense=}", lambda key, mcmc=mcmc: _draws(mcmc, key, data)


def _jitted(model: Callable, data: dict, *settings: Any) -> Callable:
    """All of `MCMC.run` inside one `jit`, so that a second call traces nothing."""
    import jax

    return jax.jit(lambda key: _draws(_mcmc(model, *settings), key, data))


def threads(model: Callable, data: dict) -> Runs:
    """One jitted chain, on a thread for each core."""
    import jax

    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def run(chain: Callable, key: Any) -> dict:
        keys = list(jax.random.split(key, CHAINS))
        chains = pool.map(lambda key: jax.device_get(chain(key)), keys)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *chains)

    for dense, warmup in itertools.product((False, True), (300, 1000)):
        chain = _jitted(model, data, dense, warmup, 1, "sequential")
        chain(jax.random.key(0))  # Or each thread would compile it.
        yield f"{dense=} {warmup=}", functools.partial(run, chain)


def vmap(model: Callable, data: dict) -> Runs:
    """All the chains in one jitted program."""
    for dense in (False, True):
        yield f"{dense=}", _jitted(model, data, dense, 300, CHAINS, "vectorized")


SIDES = {"jmcmc": jmcmc, "plain": plain, "threads": threads, "vmap": vmap}


def measure(side: str, name: str, seeds: int) -> list[Row]:
    """A row for each run. `cold` is the time to the first result, with JAX and NumPyro imported."""
    import jax

    from benchmarks import numpyro_zoo

    known = posteriordb.reference(name) if name in posteriordb.FULL_NAMES else (None, None)
    rows, cold, opened = [], None, time.perf_counter()
    for label, run in SIDES[side](numpyro_zoo.MODELS[name], numpyro_zoo.data_of(name)):
        for seed in range(seeds + 1):
            key, began = jax.random.key(seed), time.perf_counter()
            draws = jax.block_until_ready(run(key))
            seconds = time.perf_counter() - began
            cold = cold or time.perf_counter() - opened
            if seed:
                row = {"libraries": side, "label": label, "seconds": seconds, "cold": cold}
                rows.append(row | scoring.score(_scored(draws, known[0]), CHAINS, *known, False))
    return rows


def _scored(draws: dict, reference: dict | None) -> dict:
    if "factor" in draws:
        draws = draws | {"factor": draws["factor"][..., 1, 0]}  # The rest are fixed, or follow.
    return {name: np.asarray(draws[name]) for name in reference or draws}


def rates(rows: list[Row]) -> dict[tuple[str, str], float]:
    scoring.judge_by_peers(rows)
    groups = itertools.groupby(rows, lambda row: (row["libraries"], row["label"]))
    return {
        group: np.median([row.get("right", np.nan) * row["work"] / row["seconds"] for row in runs])
        for group, runs in groups
    }


def main() -> None:
    from benchmarks.numpyro_zoo import MODELS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for name in options.models:
        rows = []
        for side in options.sides:
            # Every call of the plain peer compiles, so its time hardly varies.
            seeds = 1 if side == "plain" else options.seeds
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows += pool.apply(measure, (side, name, seeds))
        scores = rates(rows)
        ours = scores.get(("jmcmc", "read once"), np.nan)
        for (side, label), rate in scores.items():
            runs = [row for row in rows if (row["libraries"], row["label"]) == (side, label)]
            print(
                f"{name:15}{side:9}{label:25}{rate:9,.0f} ESS/s"
                f"  jmcmc {ours / (rate or np.nan):7.1f}x"
                f"{1e3 * np.median([row['seconds'] for row in runs]):8.1f} ms"
                f"  right {sum(row.get('right', 0) for row in runs)}/{len(runs)}"
                f"  cold {runs[0]['cold']:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
