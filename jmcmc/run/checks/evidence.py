"""What the checks are given."""

from typing import NamedTuple

import numpy as np

from jmcmc import diagnostics
from jmcmc.core.kernel import Kernel
from jmcmc.core.state import State
from jmcmc.pytree import Array, PyTree
from jmcmc.results.sampler_statistics import SamplerStatistics


class Evidence(NamedTuple):
    """What a run leaves to be judged.

    Attributes:
        visited: every chain's position at the anchor, before the first draw, and at the last.
        starts: every chain's position before warm-up.
        faults: each chain's `Fault` bits from outside the draws.
        continuous: which recorded quantities are continuous leaves, and so should never repeat.
        integers: which recorded quantities have an integer or boolean dtype.
        draws: how many each chain recorded.
        unused: whether the continuous entries that never moved are read by nothing.
    """

    kernel: Kernel
    example: PyTree
    states: State
    sampler_statistics: SamplerStatistics
    statistics: diagnostics.Statistics
    visited: list[PyTree]
    faults: Array
    restarted: Array
    continuous: np.ndarray
    steps: Array
    integers: np.ndarray
    starts: PyTree
    draws: Array
    unused: Array
