"""Time the public features on inputs of growing size: `python -m benchmarks.scaling [SUITE ...]`.

Each case runs in a process of its own, so that its first call is cold and a time cap can end it.
"""

import argparse
import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm
from benchmarks.job import Row
from benchmarks.tables import number, table
from benchmarks.worker import timed

BATCH = 8  # data sets under `vmap`
WARM_CALLS, WARM_SECONDS = 5, 1.0


class Problem(NamedTuple):
    """`logdensity(data, position)`, with the data apart so that it can be traced."""

    logdensity: Callable[[Any, Any], jax.Array]
    data: Any
    init: Any
    support: Any = None


def skewed(dimensions: int) -> Problem:
    """Logs of independent gamma variables, with scales from 0.1 to 10."""
    rng = np.random.default_rng(0)
    data = rng.uniform(3, 9, dimensions), 10 ** rng.uniform(-1, 1, dimensions)

    def logdensity(data: Any, x: jax.Array) -> jax.Array:
        shape, scale = data
        return (shape * (x / scale - jnp.log(shape) + 1) - jnp.exp(x / scale)).sum()

    return Problem(logdensity, data, np.zeros(dimensions))


def logistic(rows: int, columns: int = 10) -> Problem:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = 1.0 * (rng.logistic(size=rows) < x @ rng.normal(0, 0.5, columns))

    def logdensity(data: Any, beta: jax.Array) -> jax.Array:
        logit = data[0] @ beta
        return (data[1] * logit - jax.nn.softplus(logit)).sum() - (beta**2).sum() / 2

    return Problem(logdensity, (x, y), np.zeros(columns))


def tree(leaves: int) -> Problem:
    """Scalars and short vectors, a third of them positive, each with a term of its own."""
    shapes = {f"p{n:03}": ((), (3,), (2,))[n % 3] for n in range(leaves)}
    support = dict.fromkeys(list(shapes)[::3], jm.positive)

    def logdensity(centres: jax.Array, p: Any) -> jax.Array:
        return sum(
            3 * jnp.log(x) - centres[n] * x if name in support else -((x - centres[n]) ** 2).sum()
            for n, (name, x) in enumerate(p.items())
        )

    init = {name: np.ones(shape) for name, shape in shapes.items()}
    return Problem(logdensity, np.linspace(1, 3, leaves), init, support)


def spins(sites: int) -> Problem:
    """A ring of binary variables in a field."""

    def logdensity(field: jax.Array, x: jax.Array) -> jax.Array:
        return (field * x + 0.5 * (x == jnp.roll(x, 1))).sum()

    return Problem(logdensity, np.linspace(-1, 2, sites), np.zeros(sites, int), jm.integer(0, 1))


class Case(NamedTuple):
    """`problem(size)` is sampled by `way`. Cases that differ only in `size` form a ladder."""

    name: str
    size: int
    problem: Callable[[int], Problem]
    way: str = "sample"
    sampler: jm.Sampler | None = None
    chains: int = 4
    draws: int = 1000
    float64: bool = False


class Outcome(NamedTuple):
    """What a timed call returns. `values` are there so that they are computed and waited for."""

    values: Any
    ok: Any = None
    sizes: Any = None


def calls(case: Case) -> Callable[[jax.Array], Outcome]:
    """The function of a key to time."""
    problem = case.problem(case.size)
    data, sampler = jax.tree.map(jnp.asarray, problem.data), case.sampler
    options = {"support": problem.support, "chains": case.chains}

    def sample(key: jax.Array, data: Any) -> Outcome:
        logdensity = partial(problem.logdensity, data)
        result = jm.sample(key, logdensity, problem.init, sampler, draws=case.draws, **options)
        return Outcome(result.draws, result.ok, jax.tree.leaves((result.ess, result.ess_tail)))

    def batched(key: jax.Array, data: Any) -> Outcome:
        copies = jax.tree.map(lambda x: jnp.stack([x] * BATCH), data)
        return jax.vmap(sample)(jax.random.split(key, BATCH), copies)

    def mean(key: jax.Array, data: Any) -> Outcome:
        logdensity = partial(problem.logdensity, data)
        estimate = jm.expectation(key, jnp.sum, logdensity, problem.init, sampler, **options)
        return Outcome(estimate.value, estimate.ok)

    def gradient(key: jax.Array, data: Any) -> Outcome:
        return Outcome(*jax.grad(lambda data: mean(key, data)[:2], has_aux=True)(data))

    def own_scan() -> Callable[[jax.Array, Any], Outcome]:
        logdensity = partial(problem.logdensity, data)
        kernel, start = jm.warmup(jax.random.key(0), logdensity, problem.init, sampler, **options)

        def step(states: Any, keys: jax.Array) -> Any:
            states = jax.vmap(kernel)(keys, states)
            return states, states.position

        def run(key: jax.Array, _: Any) -> Outcome:
            keys = jax.random.split(key, (case.draws, case.chains))
            return Outcome(jax.lax.scan(step, start, keys)[1])

        return jax.jit(run)

    ways = {
        "sample": sample,
        "jit": jax.jit(sample),
        "vmap": jax.jit(batched),
        "expectation": mean,
        "jit(grad(expectation))": jax.jit(gradient),
    }
    function = own_scan() if case.way == "own scan" else ways[case.way]
    return lambda key: jax.block_until_ready(function(key, data))


def dimensions() -> Iterator[Case]:
    """1 to 1e5 dimensions, with 4 chains of 200 draws."""
    return (Case("dimensions", 10**n, skewed, draws=200) for n in range(6))


def chains() -> Iterator[Case]:
    """1 to 1e5 chains of 200 draws, on a logistic regression of 100 rows."""
    for n in range(6):
        yield Case("chains", 10**n, lambda _: logistic(100), chains=10**n, draws=200)


def rows() -> Iterator[Case]:
    """A logistic regression with 10 columns and up to 1e6 rows."""
    return (Case("rows", 10**n, logistic) for n in range(3, 7))


def leaves() -> Iterator[Case]:
    """A pytree of up to 200 leaves."""
    yield from (Case("leaves", size, tree) for size in (2, 20, 200))
    yield Case("leaves", 200, tree, "own scan")


def blocks() -> Iterator[Case]:
    """Up to 50 Gibbs blocks of random walks."""
    for size in (5, 50):
        sampler = jm.Gibbs({name: jm.Metropolis() for name in tree(size).init})
        yield Case("blocks", size, tree, sampler=sampler)


def float64() -> Iterator[Case]:
    """Some of the other cases, in double precision."""
    yield Case("rows, float64", 10_000, logistic, float64=True)
    yield Case("dimensions, float64", 1000, skewed, draws=200, float64=True)


def ways() -> Iterator[Case]:
    """The default sampler by every other way in, on many rows and in many dimensions."""
    for way in ("own scan", "jit", "vmap", "expectation", "jit(grad(expectation))"):
        yield Case("rows", 10_000, logistic, way)
    for way in ("own scan", "jit", "vmap"):
        yield Case("dimensions", 1000, skewed, way, draws=200)


def samplers() -> Iterator[Case]:
    """Each sampler by each way in, in 10 dimensions."""
    smooth = {
        "HMC": jm.HMC(),
        "NUTS": jm.NUTS(),
        "MALA": jm.MALA(),
        "Metropolis": jm.Metropolis(),
        "Slice": jm.Slice(),
        "EllipticalSlice": jm.EllipticalSlice(0.0, 1.0),
        "Gibbs(Metropolis)": jm.Gibbs(jm.Metropolis()),
        "Mixture": jm.Mixture(jm.Metropolis(), jm.MALA()),
        "Tempered(HMC)": jm.Tempered(jm.HMC()),
    }
    for name, sampler in (*smooth.items(), ("Enumerate", jm.Enumerate())):
        problem = partial(logistic, 100) if name in smooth else spins
        for way in ("sample", "own scan", "vmap"):
            yield Case(name, 10, problem, way, sampler)


SUITES = {
    suite.__name__: suite
    for suite in (dimensions, chains, rows, leaves, blocks, float64, ways, samplers)
}


def measure(suite: str, index: int, parent: Connection) -> None:
    """Send a row for the first call, and a fuller one after each later call."""
    case = list(SUITES[suite]())[index]
    jax.config.update("jax_enable_x64", case.float64)
    warnings.simplefilter("ignore", jm.SamplingWarning)
    call = calls(case)
    row: Row = {"cold": timed(partial(call, jax.random.key(0)))[1]}
    parent.send(row)
    seconds: list[float] = []
    while len(seconds) < WARM_CALLS and sum(seconds) < WARM_SECONDS:
        (_, ok, sizes), taken = timed(partial(call, jax.random.key(1 + len(seconds))))
        seconds.append(taken)
        ess = sizes and float(min(map(np.min, jax.device_get(sizes))))
        verdict = "" if ok is None else "yes" if np.all(ok) else "no"
        parent.send(row | {"warm": statistics.median(seconds), "ess": ess, "ok": verdict})


def capped(suite: str, index: int, cap: float) -> Row:
    """The last row that a case gave, if no call may take over `cap` seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jmcmc"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=measure, args=(suite, index, sender))
    process.start()
    sender.close()
    row: Row = {}
    try:
        while receiver.poll(cap):
            row = receiver.recv()
        row["ok"] = f"over {cap:g} s"
        process.kill()
    except EOFError:
        pass
    process.join()
    return row | ({"ok": "failed"} if process.exitcode == 1 else {})


def report(suite: str, wanted: Callable[[Case], bool], cap: float) -> None:
    lines, before = [], {}
    for index, case in enumerate(SUITES[suite]()):
        if wanted(case):
            row = capped(suite, index, cap)
            smaller = before.get((case.name, case.way, case.size / 10), {})
            before[case.name, case.way, case.size] = row
            line = {"Case": case.name, "Size": f"{case.size:,}", "Way in": case.way}
            for kind, unit, scale in (("cold", "s", 1), ("warm", "ms", 1000)):
                growth = kind in row and kind in smaller and row[kind] / smaller[kind]
                line[f"{kind.title()}, {unit}"] = _figure(row.get(kind, 0) * scale)
                line[f"{kind.title()} growth"] = _figure(growth)
            lines.append(line | {"Smallest ESS": number(row.get("ess")), "ok": row.get("ok", "")})
    if lines:
        table(str(SUITES[suite].__doc__).rstrip("."), lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value else ""


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.scaling",
        description="Time the public features on inputs of growing size.",
        epilog="\n".join(f"{name:12} {suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="below; all if left out")
    parser.add_argument("--names", nargs="+", help="only the cases with these names")
    parser.add_argument("--sizes", nargs="+", type=int, help="only those of these sizes")
    parser.add_argument("--ways", nargs="+", help="only those by these ways in")
    parser.add_argument("--cap", type=float, default=60, help="seconds that one call may take")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}; choose from {list(SUITES)}")

    def wanted(case: Case) -> bool:
        pairs = (case.name, options.names), (case.size, options.sizes), (case.way, options.ways)
        return all(not chosen or value in chosen for value, chosen in pairs)

    for suite in options.suites or SUITES:
        report(suite, wanted, options.cap)


if __name__ == "__main__":
    main()
