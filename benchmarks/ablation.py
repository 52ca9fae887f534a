"""python -m benchmarks.ablation LOG [--only TEXT] [--rules NAME ...] [--references FOLDER]

Turn off each of warm-up's heuristics in turn. Work is counted in gradients, and not timed, so the
machine may be busy. Runs are added to LOG, and those that it holds are not repeated.
docs/warmup.md explains the tables.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm
from benchmarks import models, scoring
from benchmarks.calibration import targets
from benchmarks.effective import sample
from benchmarks.hard import models as hard_models
from benchmarks.hard import reference
from benchmarks.hard.catalogue import POSTERIORS
from benchmarks.job import Row
from benchmarks.tables import table
from examples import batch_reactor
from jmcmc.adaptation import trajectory
from jmcmc.core.target import Target, resolve_support
from jmcmc.pytree import as_arrays
from jmcmc.run import warmup

NONE = "none"
# Each rule, and the names in jmcmc that turn it off.
RULES: dict[str, dict[str, Any]] = {
    NONE: {},
    "heating": {"adaptation.hamiltonian._EXTRA_ENERGY": 0.0},
    "repeats": {"adaptation.trajectory._MOST_REPEATS": 1},
    "retries": {"samplers.trajectory._RETRIES": 0},
    "raised target": {"adaptation.hamiltonian._HIGHEST_TARGET": 0.0},
    "long trajectories": {"adaptation.trajectory.length": lambda width: 1.75 * width},
    "early step limit": {"adaptation.trajectory.step_limit": lambda *_: trajectory.MAX_STEPS},
    "corrected widths": {"adaptation.fisher.corrected_sd": lambda sd, covariance: sd},
    "boundary rejections": {"samplers.hmc._UNEXPLAINED": 1e30},
    "outlier chains": {"adaptation.fisher._OUTLIER_FORCE": np.inf},
    "rescue": {"adaptation.rescue._NEGLIGIBLE_LOG_MASS": np.inf},
    "overdispersion": {"adaptation.rescue._OVERDISPERSION": 1.0},
    "extra starts": {"adaptation.extra_starts.STARTS": 1},
    "one coordinate at a time": {"adaptation.random_walk._MOST_SEARCHED": 0},
    "user's units": {
        "adaptation.parameterisation.choose": lambda points, _: jnp.zeros(
            points.free.shape[1], bool
        )
    },
}
# Groups of targets with another sampler or many more seeds, and the rules that each is for.
WALK, NUTS, ONE_START = "eight, FittedMetropolis", "schools, NUTS", "two modes, one start"
README = "the README's model"
SPECIAL = {
    README: ("raised target", "repeats"),
    WALK: ("one coordinate at a time", "user's units"),
    NUTS: ("raised target",),
    ONE_START: ("overdispersion", "heating"),
}
CALIBRATION = (
    *("1-d", "10-d", "100-d", "1,000-d", "10-d, 1 chain", "four supports", "funnel"),
    *("non-centred schools", "banana", "Student's t, 5 degrees", "log-normal", "two modes"),
)
# The scalar operations that a target's seeds may take in all, for each rule.
BUDGET, MOST_SEEDS, MANY_SEEDS = 2e9, 30, 500


class CountedHMC(jm.HMC):
    """The default sampler, which also learns how many gradients its warm-up takes."""

    # A class of the user's is traced afresh at each call, which takes longer than a small run.
    __module__ = jm.HMC.__module__
    warmup_gradients: Any = None

    def __init__(self) -> None:
        super().__init__(reparameterise=False)
        vars(self).update(warmup_gradients=None)

    def adapter(self) -> jm.Adapter:
        return Counter(super().adapter(), np.float32(0))


class Counter(jm.Adapter):
    inner: jm.Adapter
    total: Any

    def settings(self):
        return self.inner.settings() | {"warmup_gradients": self.total}

    def start(self, *arguments):
        return self.replace(inner=self.inner.start(*arguments))

    def init(self, *arguments):
        return self.inner.init(*arguments), jnp.float32(0)

    def step(self, sampler, key, target, state, adaptation, window):
        state, own = self.inner.step(sampler, key, target, state, adaptation[0], window)
        return state, (own, adaptation[1] + state.info.steps.astype(np.float32))

    def end_window(self, sampler, adaptation, history, window):
        inner, own = self.inner.end_window(sampler, adaptation[0], history[0], window)
        return Counter(inner, self.total + adaptation[1].sum()), (own, 0 * adaptation[1])


def cases() -> list[tuple[str, str]]:
    """Each target, as its group and its name."""
    from_posteriordb = [name for name, posterior in POSTERIORS.items() if posterior.model]
    return [
        *(("calibration", name) for name in CALIBRATION),
        *(("boundaries", name) for name in ("truncated", "discontinuous")),
        (README, "heights"),
        (NUTS, "non-centred schools"),
        *((ONE_START, f"{gap} {sampler}") for gap in (8, 10, 12) for sampler in ("HMC", "walk")),
        *(("eight", name) for name in models.NAMES),
        *(("eight, random starts", name) for name in models.NAMES),
        *((WALK, name) for name in (*models.NAMES, "reactor")),
        *(("twenty", name) for name in from_posteriordb),
    ]


def load(group: str, name: str) -> targets.Case:
    if group == "calibration":
        return (targets.easy() | targets.hard())[name]
    if group == NUTS:
        return targets.Case(targets.hard()[name].model, {"sampler": jm.NUTS()})
    if group == ONE_START:
        gap, sampler = name.split()
        model = replace(targets.two_modes(int(gap)), init={"x": -int(gap) / 2})
        return targets.Case(model, {"sampler": jm.Metropolis()} if sampler == "walk" else {})
    if name == "reactor":
        model = models.Model(
            batch_reactor.logdensity, batch_reactor.draw_prior, batch_reactor.support
        )
        return targets.Case(model, {"sampler": jm.FittedMetropolis()})
    if group == "boundaries":
        return targets.Case(_with_boundary(name))
    if group in ("twenty", README):
        return targets.Case(hard_models.posterior(name))
    model = models.posterior(name)
    if group == WALK:
        return targets.Case(model, {"sampler": jm.FittedMetropolis(), "thin": 5})
    return targets.Case(model if group == "eight" else _from_random_starts(model))


def _with_boundary(name: str) -> models.Model:
    """Two standard normals that are cut off below 1, or are 20 times as dense above it."""
    below = -np.inf if name == "truncated" else -3.0
    grid = np.linspace(-8, 8, 160_000)
    weights = np.exp(np.where(grid > 1, 0, below) - grid**2 / 2)
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5

    def logdensity(p: models.Position) -> jax.Array:
        return (jnp.where(p["x"] > 1, 0, below) - p["x"] ** 2 / 2).sum()

    moments = {"mean": {"x": np.full(2, mean)}, "sd": {"x": np.full(2, sd)}}
    return models.Model(logdensity, {"x": np.full(2, 1.5)}, **moments)


def _from_random_starts(model: models.Model) -> models.Model:
    """As Stan starts, uniformly within 2 in unconstrained coordinates; here of the plain start."""

    def init(key: jax.Array) -> models.Position:
        like = as_arrays(model.init, "init")
        target = Target(None, resolve_support(model.support, like))
        centre = target.unconstrain(jax.tree.map(jnp.asarray, like))
        jitter = jax.random.uniform(key, centre.shape, centre.dtype, -2, 2)
        return target.constrain(centre + jitter, like)[0]

    return replace(model, init=init)


@contextlib.contextmanager
def without(rule: str) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for name, value in RULES[rule].items():
            patches.enter_context(mock.patch(f"jmcmc.{name}", value))
        # JAX would reuse its traces of these two.
        warmup._run_windows.clear_cache()
        patches.callback(warmup._run_windows.clear_cache)
        patches.enter_context(
            mock.patch.object(warmup, "_one_row", functools.partial(warmup._one_row))
        )
        if rule in ("retries", "user's units"):  # These act in programs that it caches apart.
            jax.clear_caches()
            patches.callback(jax.clear_caches)
        yield


def study(group: str, name: str, rules: list[str], log: Path, references: Path | None) -> None:
    """Add the runs of one target that the log lacks. All rules get the same seeds."""
    case = load(group, name)
    model = case.model
    known = reference.path(references, name) if references and group == "twenty" else None

    def one_run(seed: int) -> tuple[Row, jm.Result]:
        options = {"support": model.support, "sampler": CountedHMC(), **case.options}
        with model.precision():
            try:
                result = sample(seed, model.logdensity, model.init, **options)
            except jm.SamplingError as error:
                result = error.result
        statistics = jax.device_get(result.statistics)
        # Other samplers' warm-up is counted at one evaluation a step.
        steps = np.sum(result.state.count, dtype=float)
        gradients = getattr(
            result.kernel.sampler, "warmup_gradients", steps - result.info.steps.size
        )
        gradients += np.sum(result.info.steps, dtype=float)
        return {
            "ess": float(np.nan_to_num(np.minimum(statistics.ess_bulk, statistics.ess_tail)).min()),
            "gradients": float(gradients),
            "ok": result.ok,
            "wrong": result.ok and not _is_right(model, known, result),
        }, result

    for rule in dict.fromkeys([NONE, *rules]):
        done = _read(log).get((group, name), {})
        if rule in done or (rule != NONE and not _can_act(rule, group, model, done[NONE])):
            continue
        with without(rule):
            first, result = one_run(0)
            cost = first["gradients"] * result.kernel.target.cost
            seeds = len(done[NONE]) if done else int(np.clip(BUDGET // cost, 1, MOST_SEEDS))
            seeds = MANY_SEEDS if group in (README, NUTS, ONE_START) else seeds
            first["repeats"] = getattr(result.kernel.sampler, "repeats", None) is not None
            runs = [first, *(one_run(seed)[0] for seed in range(1, seeds))]
        with log.open("a") as file:
            print(json.dumps({"group": group, "name": name, "rule": rule, "runs": runs}), file=file)


def _can_act(rule: str, group: str, model: models.Model, runs: list[Row]) -> bool:
    starts = callable(model.init)
    acts = {"repeats": runs[0]["repeats"], "extra starts": starts, "overdispersion": not starts}
    if group in SPECIAL:
        return rule in SPECIAL[group]
    return rule not in SPECIAL[WALK] and acts.get(rule, True)


def _is_right(model: models.Model, known: Path | None, result: jm.Result) -> bool:
    """As far as is known."""
    if known and known.exists():
        return reference.Reference.load(known).score(jax.device_get(result.draws))["right"]
    if model.mean is None:
        return True
    with model.precision():
        draws = jax.device_get(_reported(model.report, result.draws))
    draws = {name: draws[name] for name in model.mean.keys() & draws.keys()}
    x = np.moveaxis(scoring.quantities(draws), 0, -1)
    mean, sd = (
        np.concatenate([np.ravel(m[n]) for n in sorted(draws)]) for m in (model.mean, model.sd)
    )
    allowed = np.maximum(
        scoring.MEAN_TOLERANCE * sd, scoring.MCSE_MULTIPLE * jm.diagnostics.mcse(x)
    )
    close = abs(x.std((0, 1)) / sd - 1) <= scoring.SD_TOLERANCE
    return bool((close & (abs(x.mean((0, 1)) - mean) <= allowed)).all())


@functools.partial(jax.jit, static_argnums=0)
def _reported(report: Callable[..., Any], draws: models.Position) -> models.Position:
    return jax.vmap(jax.vmap(report))(draws)


def _read(log: Path) -> dict[tuple[str, str], dict[str, list[Row]]]:
    found: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(dict)
    for row in map(json.loads, log.read_text().splitlines() if log.exists() else ()):
        found[row["group"], row["name"]][row["rule"]] = row["runs"]
    return found


def _comparison(pairs: list[tuple[list[Row], list[Row]]]) -> str:
    """Of runs with a rule and without it, on some targets."""
    if not pairs:
        return ""

    def efficiency(runs: list[Row]) -> float:
        return median(max(run["ess"], 1) / run["gradients"] for run in runs)

    ratio = geometric_mean(efficiency(off) / efficiency(on) for on, off in pairs)
    changes = [
        sum(sum(r[flag] for r in off) - sum(r[flag] for r in on) for on, off in pairs)
        for flag in ("ok", "wrong")
    ]
    return f"{ratio:.2f}, {changes[0]:+d}, {changes[1]:+d}"


def report(log: Path, by_target: bool) -> None:
    columns = defaultdict(list)
    for (group, name), rules in _read(log).items():
        columns[f"{group}: {name}" if by_target else group].append(rules)
    lines = []
    for column, each in columns.items():
        runs = [run for rules in each for run in rules[NONE]]
        counts = f"{len(runs)}, {sum(r['ok'] for r in runs)}, {sum(r['wrong'] for r in runs)}"
        cells = {
            rule: _comparison([(rules[NONE], rules[rule]) for rules in each if rule in rules])
            for rule in RULES
        }
        lines.append({"Targets": column} | cells | {NONE: counts})
    title = "With no rule off: runs, ok, wrong and ok. Else: ESS per gradient, and changes in those"
    table(title, lines)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--only", default="", help='targets whose "group: name" holds this text')
    parser.add_argument("--rules", nargs="*", choices=RULES, default=list(RULES))
    parser.add_argument("--references", type=Path, help="those of the hard_posteriors suite")
    parser.add_argument("--workers", type=int, help="processes; one for each core if left out")
    parser.add_argument("--by-target", action="store_true", help="a row for each target")
    options = parser.parse_args()
    chosen = [case for case in cases() if options.only in ": ".join(case)]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        arguments = options.rules, options.log, options.references
        for job in [pool.submit(study, *case, *arguments) for case in chosen]:
            job.result()
    report(options.log, options.by_target)


if __name__ == "__main__":
    main()
