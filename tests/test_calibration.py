"""A small part of `python -m benchmarks.calibration`, and the power of its tests."""

import numpy as np
import pytest

from benchmarks.calibration import simulation, targets
from benchmarks.calibration.verdicts import verdicts

pytestmark = pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")


def test_the_test_of_uniformity_has_its_stated_size():
    ranks = np.random.default_rng(1).integers(simulation.RANKED + 1, size=(200, 50, 1))
    rejected = sum(simulation.p_value(each, trials=999) <= 0.2 for each in ranks)
    assert abs(rejected - 40) < 4.5 * (200 * 0.2 * 0.8) ** 0.5


@pytest.mark.slow
def test_ranks_are_uniform_unless_a_bug_is_planted():
    model = simulation.change_point()
    sound = simulation.ranks(model, 150, 0)
    assert simulation.p_value(np.hstack([sound.parameters, sound.likelihood])) > 0.001
    unscaled = simulation.ranks(model, 250, 1, simulation.Bug(jacobian=True))
    blind = simulation.ranks(model, 50, 1, simulation.Bug(likelihood=True))
    assert simulation.p_value(unscaled.parameters) < 0.001
    assert simulation.p_value(blind.likelihood) < 0.001 < simulation.p_value(blind.parameters)


def test_an_easy_target_is_ok_and_its_error_bars_cover():
    runs, size = 60, 10
    found = verdicts(targets.Case(targets.skewed(size), {"store": False}), runs, 0)
    assert found.ok.all() and not found.wrong.any()
    assert abs(found.covered.mean() - 0.954) < 4.5 * (0.954 * 0.046 / (runs * size)) ** 0.5
