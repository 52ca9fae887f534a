"""Effective mode switches per second, beside TensorFlow Probability's replica exchange.

python -m benchmarks.tempering [two] [uneven] [twenty]

It needs `tfp-nightly`. A run's effective switches are the ESS of "the draw is in mode k", averaged
over modes. Compilation is left out, and jmcmc's warm-up is not. TFP gets a geometric ladder,
non-reversible swaps, steps that suit each rung, and the best of a search that is not timed.
"""

import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tensorflow_probability.substrates.jax import mcmc

import jmcmc as jm
from benchmarks.tables import number, table
from examples.several_modes import mixture

CHAINS, SCANS = 32, 3000


class Problem(NamedTuple):
    weights: np.ndarray
    centres: np.ndarray
    sds: np.ndarray

    def switches(self, draws: Any) -> float:
        """Zero if a mode's weight is wrong by more than five standard errors."""
        draws = np.asarray(draws)[:, :, None]
        modes = (((draws - self.centres) / self.sds[:, None]) ** 2).sum(-1).argmin(-1)
        inside = (modes[..., None] == np.arange(len(self.weights))).astype(np.float32)
        with np.errstate(all="ignore"):
            sizes = np.nan_to_num(np.asarray(jm.diagnostics.ess_mean(inside)))
        errors = abs(inside.mean((0, 1)) - self.weights) * np.sqrt(sizes)
        right = sizes.min() > 0 and (errors < 5 * np.sqrt(self.weights * (1 - self.weights))).all()
        return float(sizes.mean()) * right


PROBLEMS = {
    "two": ([0.5, 0.5], [[-10], [10]], [1, 1]),
    "uneven": ([0.8, 0.2], [[-3] * 5, [5] * 5], [0.5, 1.5]),
    "twenty": ([0.05] * 20, np.random.default_rng(0).uniform(0, 10, (20, 2)), [0.1] * 20),
}
Runs = Iterator[tuple[str, Callable[[Any], Any]]]


def ours(problem: Problem, **sizes: int) -> Callable[[Any], Any]:
    sampler, logdensity = jm.Tempered(jm.Metropolis()), mixture(*problem)
    return lambda key: jm.sample(key, logdensity, problem.centres[-1], sampler, **sizes).draws


def theirs(problem: Problem) -> Runs:
    logdensity = jax.vmap(jax.vmap(mixture(*problem)))
    dimension = problem.centres.shape[1]
    start = jnp.broadcast_to(problem.centres[-1], (CHAINS, dimension))

    @jax.jit(static_argnames="kind")
    def run(key: Any, betas: Any, step: Any, kind: str) -> Any:
        steps = (step / jnp.sqrt(betas))[:, None, None]

        def make_kernel(tempered: Any) -> Any:
            if kind == "HMC":
                return mcmc.HamiltonianMonteCarlo(tempered, steps / 2 / dimension**0.25, 3)
            walk = mcmc.random_walk_normal_fn([steps * 2.4 / dimension**0.5])
            return mcmc.RandomWalkMetropolis(tempered, walk)

        kernel = mcmc.ReplicaExchangeMC(
            lambda x: logdensity(x.reshape(-1, CHAINS, dimension)).reshape(x.shape[:-1]),
            betas,
            make_kernel,
            mcmc.even_odd_swap_proposal_fn(1.0),
        )
        draws = mcmc.sample_chain(
            SCANS, start, kernel=kernel, num_burnin_steps=SCANS // 8, trace_fn=None, seed=key
        )
        return draws.swapaxes(0, 1)

    grid = [("walk", 4), ("walk", 8), ("HMC", 5)], (0.1, 0.03, 0.003), (1, 2, 4, 8)
    for (kind, rungs), hottest, width in itertools.product(*grid):
        settings = np.geomspace(1, hottest, rungs), width * problem.sds.min(), kind
        name = f"{kind}, {rungs} rungs to {hottest}, step x{width}"
        yield name, lambda key, settings=settings: run(key, *settings)


def speed(problem: Problem, run: Callable[[Any], Any], seeds: range) -> float:
    """Over these seeds, for a run that has been compiled."""
    switches = seconds = 0.0
    for seed in seeds:
        began = time.perf_counter()
        draws = jax.block_until_ready(run(jax.random.key(seed)))
        seconds += time.perf_counter() - began
        switches += problem.switches(draws)
    return switches / seconds


def compare(name: str) -> Iterator[dict[str, str]]:
    problem = Problem(*(np.asarray(part, np.float32) for part in PROBLEMS[name]))
    tried, compiled = [], set()
    for settings, run in theirs(problem):
        if (program := settings.split(" to ")[0]) not in compiled:
            compiled.add(program)
            jax.block_until_ready(run(jax.random.key(0)))
        tried.append((speed(problem, run, range(1)), settings, run))
    finalists = sorted(tried, key=lambda trial: trial[0])[-3:]
    rival, settings = max((speed(problem, run, range(1, 4)), label) for _, label, run in finalists)
    yield {"Target": name, "Sampler": f"TFP: {settings}", "Per second": number(rival), "Ratio": "1"}
    matched = {"chains": CHAINS, "draws": SCANS}
    for label, options in (("as many chains and draws", matched), ("4 chains of 1,000", {})):
        run = ours(problem, **options)
        run(jax.random.key(0))
        own = speed(problem, run, range(1, 4))
        ratio = number(own / rival) if rival else "TFP is wrong"
        yield {
            "Target": name,
            "Sampler": f"jmcmc: {label}",
            "Per second": number(own),
            "Ratio": ratio,
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore", jm.SamplingWarning)
    lines = [line for name in sys.argv[1:] or PROBLEMS for line in compare(name)]
    table("Effective mode switches", lines)
