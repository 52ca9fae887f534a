"""Spins beside THRML, clusters beside local updates, and molecules beside Numba.

python -m benchmarks.spins [lattice] [graph] [build] [clusters] [molecules] [gpu]

Our times are those of whole `jm.sample` calls, after one that compiles. With no names, all but
`gpu` are run. That one needs no peer, and sizes its runs for an H100.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm
from examples.lennard_jones import Fluid

CRITICAL = 0.440687
KEY = jax.random.key(0)
CORES = len(os.sched_getaffinity(0))


def timed(call: Callable[[], Any], repeats: int = 2) -> tuple[float, Any]:
    """The least time of a call, after one that compiles, and what it returns."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return min(times[1:]), result


def flip_rate(model: Any, chains: int, sweeps: int, repeats: int = 2, **options: Any) -> float:
    """Attempted flips a nanosecond, with the energy recorded 100 times."""
    options = {"sampler": jm.Chromatic(), "thin": sweeps // 100, **options}
    options |= {"chains": chains, "warmup": 0, "draws": 100, "keep": model.energy}
    seconds, result = timed(lambda: jm.sample(KEY, model, model.random, **options), repeats)
    energy = np.asarray(result.draws)[:, 50:].mean() / model.graph.sites
    print(f"  energy for each site {energy:.5f}, engine {result.engine.name}")
    return chains * sweeps * model.graph.sites / seconds / 1e9


def thrml_rate(model: Any, chain_counts: tuple[int, ...], flips: float) -> float:
    """The same for THRML, on our colouring, at its best number of chains."""
    import thrml
    from thrml.models import IsingEBM, IsingSamplingProgram

    graph = model.graph
    nodes = [thrml.SpinNode() for _ in range(graph.sites)]
    edges = [(nodes[i], nodes[j]) for i, j in np.asarray(graph.edges).tolist()]
    fields = jnp.broadcast_to(model.field, graph.shape).ravel()
    energy = IsingEBM(
        nodes, edges, fields, jnp.broadcast_to(model.coupling, len(edges)), model.beta
    )
    colours = np.asarray(graph.colouring).ravel()
    sites = [np.flatnonzero(colours == colour) for colour in np.unique(colours)]
    blocks = [thrml.Block([nodes[i] for i in part]) for part in sites]
    program = IsingSamplingProgram(energy, blocks, [])

    def rate(chains: int) -> float:
        sweeps = int(flips / chains / graph.sites)
        schedule = thrml.SamplingSchedule(0, 2, sweeps)

        @jax.jit
        @jax.vmap
        def run(key: jax.Array) -> Any:
            start = [jax.random.bernoulli(key, shape=part.shape) for part in sites]
            return thrml.sample_states(key, program, schedule, start, [], blocks)

        keys = jax.random.split(KEY, chains)
        return chains * sweeps * graph.sites / timed(lambda: run(keys), 1)[0] / 1e9

    return max(map(rate, chain_counts))


def compare(case: str, ours: float, peer: str, theirs: float, unit: str) -> None:
    print(f"{case}: {ours:.4g} {unit}; {peer} {theirs:.4g}; {ours / theirs:.1f}x", flush=True)


def ising(side: int, beta: float = 0.42) -> Any:
    return jm.spins.Ising(jm.spins.lattice((side, side)), beta)


def random_glass(sites: int = 10_000, degree: int = 6) -> Any:
    """An Erdős-Rényi graph with Gaussian couplings and fields."""
    generator = np.random.default_rng(0)
    pairs = np.unique(np.sort(generator.integers(sites, size=(sites * degree // 2, 2))), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    coupling, field = generator.normal(size=len(pairs)), generator.normal(size=sites)
    return jm.spins.Ising(jm.spins.graph(pairs, sites), 0.3, coupling, field)


def lattice() -> None:
    model = ising(256)
    theirs = thrml_rate(model, (1, 8), 2e7)
    compare("Ising 256 x 256", flip_rate(model, 8, 20_000), "THRML", theirs, "flips/ns")
    plain = flip_rate(model, 8, 500, sampler=jm.Chromatic(packed=False))
    compare("the same, not packed", plain, "THRML", theirs, "flips/ns")


def graph() -> None:
    model = random_glass()
    theirs = thrml_rate(model, (8, 64), 2e7)
    compare("random graph, 10,000 sites", flip_rate(model, 8, 3000), "THRML", theirs, "flips/ns")


def build() -> None:
    began = time.perf_counter()
    jax.block_until_ready(ising(4096))
    print(f"building Ising 4096 x 4096: {time.perf_counter() - began:.4f} s")


def clusters() -> None:
    """All start in equilibrium. Local updates flip m so seldom that its ESS is rough."""
    model = ising(256, CRITICAL)

    def keep(spins: jax.Array) -> jax.Array:
        return jnp.stack([model.magnetisation(spins), abs(model.magnetisation(spins))])

    def ess_rates(sampler: Any, draws: int, thin: int) -> np.ndarray:
        jm.sample(KEY, model, start, sampler, draws=draws, thin=min(thin, 2), keep=keep)
        began = time.perf_counter()
        ess = np.asarray(
            jm.sample(KEY, model, start, sampler, draws=draws, thin=thin, keep=keep).ess
        )
        seconds = time.perf_counter() - began
        print(f"  {sampler.traits().label}: ESS of m and |m| {ess.round()} in {seconds:.1f} s")
        return ess / seconds

    start = jm.sample(KEY, model, model.random, jm.SwendsenWang(), chains=2, draws=10, keep=keep)
    local = np.max(
        [ess_rates(jm.Chromatic(rule), 1000, 1000) for rule in ("gibbs", "metropolis")], 0
    )
    rates = zip(("m", "|m|"), ess_rates(jm.SwendsenWang(), 3000, 1), local, strict=True)
    for name, ours, theirs in rates:
        compare(f"Swendsen-Wang, critical 256 x 256, {name}", ours, "Chromatic", theirs, "ESS/s")


def move_rate(fluid: Fluid, replicas: int, sweeps: int) -> tuple[float, float]:
    """Moves a second, and the tuned step."""
    options = {"keep": fluid.measure, "draws": 10, "thin": sweeps // 10}
    warm = jm.sample(
        KEY, None, fluid.start(), fluid.sweep(), chains=replicas, warmup=100, **options
    )
    seconds, _ = timed(lambda: jm.sample(KEY, None, warm, **options), 1)
    return replicas * sweeps * fluid.particles / seconds, float(
        warm.kernel.sampler.samplers[0].scale
    )


def numba_rate(fluid: Fluid, scale: float, moves: int, fast: bool) -> float:
    """One core. With `fast`, float32 and fast-math let LLVM vectorise the pair loop."""
    import numba

    real = np.float32 if fast else np.float64
    box, inverse, reach = real(fluid.box), real(1 / fluid.box), real(fluid.cutoff**2)
    temperature, options = fluid.temperature, {"fastmath": fast, "error_model": "numpy"}

    @numba.njit(**options)
    def energy(x: np.ndarray, i: int, a: float, b: float, c: float) -> float:
        total = real(0)
        for j in range(x.shape[1]):
            da, db, dc = x[0, j] - a, x[1, j] - b, x[2, j] - c
            da -= box * np.rint(da * inverse)
            db -= box * np.rint(db * inverse)
            dc -= box * np.rint(dc * inverse)
            square = da * da + db * db + dc * dc
            sixth = real(1) / (square * square * square)
            total += sixth * (sixth - real(1)) if (square < reach) & (j != i) else real(0)
        return 4 * total

    @numba.njit(**options)
    def run(x: np.ndarray) -> None:
        for _ in range(moves):
            i = np.random.randint(x.shape[1])
            a = real((x[0, i] + np.random.uniform(-scale, scale)) % box)
            b = real((x[1, i] + np.random.uniform(-scale, scale)) % box)
            c = real((x[2, i] + np.random.uniform(-scale, scale)) % box)
            rise = energy(x, i, a, b, c) - energy(x, i, x[0, i], x[1, i], x[2, i])
            if rise < 0 or np.random.random() < np.exp(-rise / temperature):
                x[0, i], x[1, i], x[2, i] = a, b, c

    x = np.ascontiguousarray(fluid.start().T, real)
    return moves / timed(lambda: run(x))[0]


def molecules() -> None:
    fluid = Fluid(0.85, 0.776)
    rate, scale = move_rate(fluid, CORES, 3000)
    for peer, fast in (("Numba", False), ("Numba, float32 and fast-math", True)):
        theirs = numba_rate(fluid, scale, 200_000, fast) / 1e6
        compare(
            "Lennard-Jones, 500 particles", rate / CORES / 1e6, peer, theirs, "M moves/s a core"
        )


def gpu() -> None:
    """The Ising energy should be Onsager's, -1.22606."""
    print(f"Ising, 32 of 4096 x 4096: {flip_rate(ising(4096), 32, 5000, 1):,.0f} flips/ns")
    rate, _ = move_rate(Fluid(0.85, 0.776), 4096, 500)
    print(f"Lennard-Jones, 4,096 replicas of 500 particles: {rate / 1e6:,.0f} M moves/s")


if __name__ == "__main__":
    warnings.simplefilter("ignore", jm.SamplingWarning)  # Runs are sized for timing, not mixing.
    cases = {case.__name__: case for case in (lattice, graph, build, clusters, molecules, gpu)}
    if unknown := set(sys.argv[1:]) - set(cases):
        sys.exit(f"Unknown benchmarks {sorted(unknown)}. Choose from {list(cases)}.")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {CORES} cores")
    for name in sys.argv[1:] or list(cases)[:-1]:
        cases[name]()
