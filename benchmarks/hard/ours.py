"""jmcmc's trial on a hard posterior."""

from pathlib import Path

import jax

import jmcmc as jm
from benchmarks.effective import sample, verdict
from benchmarks.hard import models
from benchmarks.hard.catalogue import CHAINS
from benchmarks.hard.reference import Reference
from benchmarks.job import Row, Trial


def trials(model: str, draws: int, reference_path: str) -> list[Trial]:
    target, sampler = models.posterior(model), models.SAMPLERS.get(model)
    options = {"support": target.support, "chains": CHAINS, "draws": draws}

    def run(seed: int) -> jm.Result:
        with target.precision():
            return sample(seed, target.logdensity, target.init, sampler, **options)

    def score(result: jm.Result) -> Row:
        positions = jax.device_get(result.draws)
        return Reference.load(Path(reference_path)).score(positions) | verdict(result)

    return [Trial(run, score, CHAINS * draws)]
