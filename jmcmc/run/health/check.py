"""What the checks are given, and what they return."""

from typing import Any, NamedTuple

import numpy as np

from jmcmc import diagnostics
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import Frozen, PyTree, static
from jmcmc.core.state import State
from jmcmc.run.tally import Tally

# The first raises, the second warns, and the third is only mentioned in the summary.
INVALID, DOUBTFUL, NOTABLE = "invalid", "doubtful", "notable"


class Check(Frozen):
    """One verdict. `messages.py` has the sentence for its `topic`, which `details` fill in."""

    failed: Any
    details: dict[str, Any]
    topic: str = static()
    severity: str = static()
    block: str = static("")
    # For a topic that `messages.py` does not know. With no `details`, it is given verbatim.
    sentence: str = static("", repr=False)


class Evidence(NamedTuple):
    """What a run leaves to be judged.

    Attributes:
        visited: every chain's position at the anchor, before the first draw, and at the last.
        starts: every chain's position before warm-up.
        faults: each chain's `Fault` bits from outside the tally.
        continuous: which recorded quantities are continuous leaves, and so should never repeat.
        integers: which recorded quantities have an integer or boolean dtype.
        draws: how many each chain recorded.
        unused: whether the continuous entries that never moved are read by nothing.
    """

    kernel: Kernel
    example: PyTree
    states: State
    tally: Tally
    statistics: diagnostics.Statistics
    visited: list[PyTree]
    faults: Any
    restarted: Any
    continuous: np.ndarray
    steps: Any
    integers: np.ndarray
    starts: PyTree
    draws: Any
    unused: Any


def check(topic: str, severity: str, failed: Any, block: str = "", **details: Any) -> Check:
    return Check(failed, details, topic, severity, block)
