"""Run one case on many seeds, and compare `ok` and `mcse` with the truth."""

import math
from typing import NamedTuple

import jax
import numpy as np

import jmcmc as jm
from benchmarks.calibration.targets import Case, easy, hard
from benchmarks.scoring import MCSE_MULTIPLE, MEAN_TOLERANCE, SD_TOLERANCE

CASES = {"easy": easy, "hard": hard}


class Verdicts(NamedTuple):
    """For each run. `covered` is the share of its means that are within 2 MCSE of the truth."""

    ok: np.ndarray
    wrong: np.ndarray
    covered: np.ndarray


def study(part: str, name: str, scale: float, seed: int) -> Verdicts:
    """One of `CASES`, by name, since a density cannot be sent to another process."""
    case = CASES[part]()[name]
    return verdicts(case, math.ceil(case.runs * scale), seed)


def verdicts(case: Case, runs: int, seed: int) -> Verdicts:
    """With no known moments, no run is wrong and `covered` is NaN."""
    model = case.model

    def one_run(key: jax.Array) -> tuple[bool, bool, float]:
        result = jm.sample(key, model.logdensity, model.init, support=model.support, **case.options)
        if model.mean is None or model.sd is None:
            return result.ok, False, np.nan
        names = sorted(model.mean.keys() & result.mean.keys())
        true_mean, true_sd, mean, sd, mcse = (
            np.concatenate([np.ravel(tree[name]) for name in names])
            for tree in (model.mean, model.sd, result.mean, result.sd, result.mcse)
        )
        error = abs(mean - true_mean)
        right = error <= np.maximum(MEAN_TOLERANCE * true_sd, MCSE_MULTIPLE * mcse)
        right &= abs(sd / true_sd - 1) <= SD_TOLERANCE
        if case.neck:
            right &= _has_its_share(np.asarray(result.draws[case.neck[0]] < case.neck[1], float))
        return result.ok, not right.all(), np.mean(error <= 2 * mcse)

    keys = jax.random.split(jax.random.key(seed), runs)
    return Verdicts(*map(np.array, zip(*map(one_run, keys), strict=True)))


def _has_its_share(below: np.ndarray, share: float = 0.01) -> bool:
    """A run that never enters the neck has no MCSE there, so that of exact draws is the least."""
    error = np.fmax(jm.diagnostics.mcse(below), math.sqrt(share * (1 - share) / below.size))
    return bool(abs(below.mean() - share) <= MCSE_MULTIPLE * error)
