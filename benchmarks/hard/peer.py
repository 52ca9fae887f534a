"""nutpie on the ports. `python -m benchmarks.hard.peer FOLDER NAME` makes a reference."""

import sys
from functools import cache, partial
from pathlib import Path

import nutpie
import pymc as pm
from arviz_stats.base import array_stats
from nutpie.sample import CompiledModel
from xarray import DataTree

from benchmarks import scoring
from benchmarks.hard import ports, reference
from benchmarks.hard.catalogue import CHAINS, POSTERIORS
from benchmarks.hard.reference import LARGEST_RHAT, Reference
from benchmarks.job import Row, Trial
from benchmarks.nutpie_peer import sample

REFERENCE_SEED = 1_000_000  # No timed run has it.


def trials(model: str, adaptations: list[str], draws: int, reference_path: str) -> list[Trial]:
    port = cache(partial(ports.port, model))
    compiled = cache(lambda: _compile(port()))

    def run(adaptation: str, seed: int) -> DataTree:
        return sample(compiled(), seed=seed, chains=CHAINS, draws=draws, adaptation=adaptation)

    def score(trace: DataTree) -> Row:
        positions = _positions(port(), trace)
        ok = not _divergent_share(trace) and _largest_rhat(positions) <= LARGEST_RHAT
        return Reference.load(Path(reference_path)).score(positions) | {"ok": ok}

    return [
        Trial(partial(run, each), score, CHAINS * draws, {"adaptation": each}, compiled)
        for each in adaptations
    ]


def make_reference(name: str) -> Reference:
    port, run = ports.reference_form(name), POSTERIORS[name].reference
    trace = sample(
        _compile(port),
        seed=REFERENCE_SEED,
        chains=CHAINS,
        draws=run.draws,
        tune=run.tune,
        adaptation=run.adaptation,
        target_accept=run.target_accept,
    )
    positions = _positions(port, trace)
    return Reference.of(positions, _largest_rhat(positions), _divergent_share(trace))


def _compile(model: pm.Model) -> CompiledModel:
    """Like jmcmc, it records the parameters and nothing derived from them."""
    return nutpie.compile_pymc_model(model, var_names=[each.name for each in model.free_RVs])


def _positions(model: pm.Model, trace: DataTree) -> scoring.Arrays:
    return {each.name: trace.posterior[each.name].values for each in model.free_RVs}


def _largest_rhat(positions: scoring.Arrays) -> float:
    return float(array_stats.rhat(scoring.quantities(positions)).max())


def _divergent_share(trace: DataTree) -> float:
    return float(trace.sample_stats["diverging"].mean())


if __name__ == "__main__":
    folder, name = sys.argv[1:]
    make_reference(name).save(reference.path(Path(folder), name))
