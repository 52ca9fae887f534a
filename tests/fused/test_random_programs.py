"""Seeded random programs, which combine operations in ways that nobody thought to test."""

import numpy as np
import pytest

from tests.fused import fuzz
from tests.fused.machines import assert_same, on_gpu, one_step, run_fused, run_scan
from tests.fused.programs import EXTENTS, Program


def random_job(seed, in_step=False):
    rng = np.random.default_rng(seed)
    shared = [rng.normal(size=rng.choice(EXTENTS, 2)).astype(np.float32) for _ in range(2)]
    own = [rng.normal(size=(3, *rng.choice(EXTENTS, 2))).astype(np.float32) for _ in range(2)]

    def function(shared, carry):
        turn = shared[1] if in_step else carry[1]
        return Program(seed, [*shared[0], *carry[0]], carry[1], turn).grow(14)[1::2]

    return one_step(function, (shared, np.int32(3)), (own, np.int32([0, 3, 21])))


@pytest.mark.parametrize(
    ("seed", "machine"),
    [
        *enumerate(["host", "host", "packed"] * 2),
        *((seed, f"emulated-{lanes}") for seed, lanes in enumerate((2, 16, 64), 6)),
        *(
            pytest.param(seed, *machine.values, marks=machine.marks)
            for seed, machine in enumerate(on_gpu(*(1, 4, 32, 128) * 3))
        ),
    ],
)
def test_a_random_program_matches_jax(seed, machine):
    job = random_job(seed, in_step=machine == "packed")
    assert_same(run_fused(machine, job), run_scan(job))


@pytest.mark.parametrize("batch", [pytest.param(0, marks=pytest.mark.quick), *range(1, 24)])
def test_short_programs_with_gradients_ties_and_comparisons(batch):
    assert fuzz.failures(batch) == []
