"""The benchmark of hard posteriors. Set HARD_POSTERIORS to their folder to build the models."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.hard import catalogue, models, suite
from benchmarks.hard.reference import Reference
from benchmarks.job import Job
from benchmarks.runner import Runner
from benchmarks.tables import Outcome


@pytest.mark.skipif(catalogue.VARIABLE not in os.environ, reason="HARD_POSTERIORS is not set")
@pytest.mark.parametrize("name", catalogue.POSTERIORS)
def test_each_model_has_a_finite_density_at_its_start(name):
    model = models.posterior(name)
    with model.precision():
        start = {leaf: jnp.asarray(value, float) for leaf, value in model.init.items()}
        assert np.isfinite(jax.jit(model.logdensity)(start))


def heavy_tailed(seed, draws):
    """Half-Cauchy, which has no mean."""
    return np.abs(np.random.default_rng(seed).standard_cauchy((4, draws, 3)))


@pytest.fixture(scope="module")
def known():
    return Reference.of({"x": heavy_tailed(0, 10_000)}, rhat=1.0, divergent_share=0.0)


def test_a_saved_reference_finds_exact_draws_right(known, tmp_path):
    known.save(tmp_path / "x.npz")
    loaded = Reference.load(tmp_path / "x.npz")
    assert loaded.converged
    for seed in range(1, 11):
        row = loaded.score({"x": heavy_tailed(seed, 1000)})
        assert row["right"] and row["work"] > 2500


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: 1.3 * x,
        lambda x: np.where(x < 0.15, x[::-1] + 0.15, x),  # It misses the neck of a funnel.
        np.ones_like,
        lambda x: np.where(x > 100, np.nan, x),
    ],
)
def test_a_reference_finds_spoilt_draws_wrong(known, spoil):
    assert not known.score({"x": spoil(heavy_tailed(1, 1000))})["right"]


def test_the_error_of_a_short_reference_is_allowed_for_and_marked():
    short = Reference.of({"x": heavy_tailed(0, 50)}, rhat=1.0, divergent_share=0.0)
    assert short.score({"x": heavy_tailed(1, 10_000)})["right"]
    assert not short.converged


def run(work, right=True):
    return {"work": work, "seconds": 2.0, "right": right, "ok": True}


@pytest.mark.parametrize(
    "ours, peer, text, ratio",
    [
        ([run(300)], [run(100)], "3", 3),
        ([run(300, False), run(400, False), run(500)], [run(100)], "0", None),
        ([{"error": "..."}], [run(100)], "0", None),
        ([run(300)], [run(100, False)], "∞", None),
        ([run(300)], [{"error": "..."}], "", None),
        ([run(300)], [{"capped": 90, "bound": 50}], "> 3", None),
        ([run(300)], [], "", None),
    ],
)
def test_only_two_measured_scores_enter_the_mean(known, ours, peer, text, ratio):
    case = suite.Case("heights", known, Outcome(ours), Outcome(peer))
    assert (case.ratio_text, case.ratio) == (text, ratio)


def test_a_failed_job_is_a_row_and_only_finished_jobs_are_resumed(tmp_path):
    log, lock = tmp_path / "log", tmp_path / "lock"
    lock.touch()
    finished, failing = (Job(f"missing.{task}", {}, (), 1, 10, 10) for task in "ab")
    log.write_text(json.dumps({"job": "missing.a", "libraries": ["jmcmc"]} | run(7)) + "\n")
    for failures in (1, 2):
        kept, failed = Runner(str(lock), 1, 600, log, None, resume=True).run([finished, failing])
        assert kept["work"] == 7
        assert failed["raised"].startswith("ModuleNotFoundError")
        assert len(log.read_text().splitlines()) == 1 + failures
