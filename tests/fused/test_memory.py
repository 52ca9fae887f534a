"""A process keeps a bounded number of models, and what the user still holds goes on working."""

import gc
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc import engines
from jmcmc.engines.fused import builds, runtime
from jmcmc.run import draw
from jmcmc.tracing import caches
from tests.checks import assert_mean, assert_trees_equal, doubtful, key
from tests.fused.machines import one_step


def maps():
    gc.collect()
    return Path("/proc/self/maps").read_text().splitlines()


def sample(centre, init=0.0):
    return doubtful(key(), lambda x: -abs(x - centre), init, jm.Metropolis(2.0), warmup=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_old_programs_are_let_go(monkeypatch):
    monkeypatch.setattr(caches, "_programs", 0)
    first = sample(0.5)
    users = jax.jit(lambda x: x + 1)
    users(0)
    before = len(maps())
    for centre in (1.5, 2.5, 3.5):
        sample(centre)
    grown = len(maps()) - before
    monkeypatch.setattr(caches, "MOST_PROGRAMS", 3)
    monkeypatch.setattr(caches, "_trims", 0)
    assert_trees_equal(sample(0.5).draws, first.draws)
    assert len(maps()) - before < grown / 3
    assert users._cache_size() == 1
    monkeypatch.setattr(caches, "MOST_PROGRAMS", 0)
    monkeypatch.setattr(caches, "TRIMS_A_FULL_CLEARING", 1)
    assert sample(0.5, first).engine == "fused"
    assert users._cache_size() == 0
    assert first.kernel(key(), first.kernel.init(0.0)).count == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_old_kernels_are_unloaded_and_come_back_when_needed(monkeypatch):
    def adding(amount):
        job = one_step(lambda _, x: x + amount, (), np.zeros(2, np.float32))
        return jax.jit(lambda x: engines.run(job._replace(carry=x), "fused")[1][0, 0])

    monkeypatch.setattr(builds, "MOST_KEPT", 2)
    held = [adding(amount) for amount in range(101, 106)]
    counts = []
    for _ in range(2):
        assert [function(jnp.zeros(2)) for function in held] == list(range(101, 106))
        assert len(runtime.kernels._futures) == 2
        counts.append(sum("kernel.so" in line for line in maps()))
    assert counts[0] == counts[1] > 0


def test_enumerate_takes_memory_in_proportion_to_the_support(monkeypatch):
    values, sizes, chunk = 10**6, [], draw._chunk

    def measured(*arguments):
        compiled = chunk.lower(*arguments).compile()
        sizes.append(compiled.memory_analysis().temp_size_in_bytes)
        return chunk(*arguments)

    def logdensity(k):
        return -(((k - 7e5) / 1000) ** 2) / 2

    monkeypatch.setattr(draw, "_chunk", measured)
    options = {"support": jm.discrete(np.arange(values)), "chains": 2, "draws": 50, "warmup": 0}
    for engine in ("fused", "scan"):
        result = doubtful(key(), logdensity, 0, jm.Enumerate(), engine=engine, **options)
        assert_mean(result.draws, 7e5, 700)
    assert max(sizes) < 2 * 100 * values
