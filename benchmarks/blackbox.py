"""The batch reactor through `solve_ivp`: ESS per call beside emcee, overhead, and two workers.

python -m benchmarks.blackbox [calls] [overhead] [workers]

Both libraries start from the prior, and every call to the simulator counts. emcee is given its
best: the better of two moves and of two ensembles, and the burn-in that suits each run, chosen
afterwards. Its trials use the JAX twin of the model, which has the same posterior and is quicker.
"""

import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import emcee
import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jmcmc as jm
from benchmarks.tables import number, table
from examples import batch_reactor as reactor
from examples import scipy_reactor

SEEDS = range(3)
EMCEE_CALLS = 128_000
MOVES = {
    "stretch": None,
    "differential evolution": [(emcee.moves.DEMove(), 0.8), (emcee.moves.DESnookerMove(), 0.2)],
}


def emcee_efficiency(seed: int, walkers: int, moves: Any) -> float:
    """The least bulk ESS per call. Proposals off the support are free, as they are for jmcmc."""
    starts = jax.vmap(reactor.draw_prior)(jax.random.split(jax.random.key(seed), walkers))
    calls = []

    def logdensity(rows: np.ndarray) -> np.ndarray:
        values = np.asarray(twin(rows), float)
        calls.append(np.isfinite(values).sum())
        return values

    sampler = emcee.EnsembleSampler(walkers, len(starts), logdensity, moves=moves, vectorize=True)
    state = np.random.RandomState(seed).get_state()
    start = emcee.State(np.stack(jax.tree.leaves(starts), 1).astype(float), random_state=state)
    sampler.run_mcmc(start, EMCEE_CALLS // walkers, skip_initial_state_check=True)
    draws, heights = sampler.get_chain().swapaxes(0, 1), sampler.get_log_prob().T
    # Walkers that never arrive are dropped, as a careful user would.
    arrived = heights[:, -100:].mean(1) > heights.max() - 20
    burn_ins = (np.linspace(0.05, 0.7, 14) * draws.shape[1]).astype(int)
    sizes = [jm.diagnostics.ess_bulk(draws[arrived, burn_in:]).min() for burn_in in burn_ins]
    return float(max(sizes)) / sum(calls)


@jax.jit
@jax.vmap
def twin(row: jax.Array) -> jax.Array:
    p = ravel_pytree(reactor.truth)[1](row)
    inside = [support.contains(p[name]) for name, support in reactor.support.items()]
    return jax.numpy.where(jax.numpy.stack(inside).all(), reactor.logdensity(p), -np.inf)


def calls() -> None:
    rivals = {
        f"emcee, {walkers} walkers, {name}": median(
            emcee_efficiency(s, walkers, move) for s in SEEDS
        )
        for name, move in MOVES.items()
        for walkers in (16, 32)
    }
    runs = [scipy_reactor.main(seed) for seed in SEEDS]
    own = median(min(map(float, run.ess.values())) / count for run, count in runs)
    label = f"jmcmc, defaults, ok in {sum(run.ok for run, _ in runs)} of {len(runs)}"
    lines = [
        {
            "Sampler": name,
            "ESS per call": number(rate),
            "Ratio": number(rate / max(rivals.values())),
        }
        for name, rate in {**rivals, label: own}.items()
    ]
    table("Effective draws for each call to the simulator", lines)


def seconds_a_call(box: Any, run: Callable[[], Any]) -> float:
    run()
    before, began = box.calls, time.perf_counter()
    run()
    return (time.perf_counter() - began) / (box.calls - before)


def overhead() -> None:
    box, lines = jm.blackbox(lambda p: -sum(x * x for x in p.values())), []
    for chains in (1, 4, 16):

        def run(chains: int = chains) -> Any:
            return jm.warmup(jax.random.key(0), box, dict.fromkeys("abcde", 0.0), chains=chains)

        lines.append({"Chains": chains, "ms a call": number(1e3 * seconds_a_call(box, run))})
    table("All the time spent, with a function that does next to nothing", lines)


def workers() -> None:
    key, lines = jax.random.key(0), []
    options: dict[str, Any] = {"support": reactor.support, "chains": 16}
    sampler = jm.FittedMetropolis()
    tuned = jm.sample(key, reactor.logdensity, reactor.draw_prior, sampler, **options)
    for method, steps in (("LSODA", 150), ("Radau", 25)):
        logdensity = scipy_reactor.reactor_model(
            reactor.times, np.asarray(reactor.readings), method
        )
        times = []
        for count in (1, 2):
            box = jm.blackbox(logdensity, count)
            step = jax.jit(jax.vmap(jm.kernel(box, tuned.kernel.sampler, reactor.support)))

            def run(step: Any = step, steps: int = steps) -> None:
                states = tuned.state
                for keys in jax.random.split(key, (steps, 16)):
                    states = step(keys, states)
                jax.block_until_ready(states)

            times.append(seconds_a_call(box, run))
        cost, gain = number(1e3 * times[0]), number(times[0] / times[1])
        lines.append({"Solver": method, "ms a call": cost, "Speed-up": gain})
    table("Two workers, 16 chains", lines)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("calls", "overhead", "workers"):
        {"calls": calls, "overhead": overhead, "workers": workers}[name]()
