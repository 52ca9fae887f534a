"""What the samplers themselves reported."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from jmcmc.core.check import DOUBTFUL, INVALID, NOTABLE, Check, check
from jmcmc.core.state import Fault
from jmcmc.run.checks.evidence import Evidence

# Shares of steps. Below them a fault is mentioned, and above them it is a problem. Any other
# fault makes the draws invalid.
_TOLERATED = {
    Fault.NAN_PROPOSAL: 0.002,
    Fault.DIVERGENT: 0.002,
    Fault.AT_EDGE: 0.005,
    Fault.TREE_DEPTH: np.inf,
}


def checks(xp: ModuleType, evidence: Evidence) -> Iterator[Check]:
    # Rows are the samplers, and then whatever cannot be put down to one.
    faults = xp.stack([*evidence.sampler_statistics.faults, evidence.faults])
    for fault in Fault:
        if fault not in _TOLERATED:
            seen = fault.among(faults).ravel()
            move, chain = divmod(seen.argmax(), faults.shape[1])
            yield check(str(fault.name), INVALID, seen.any(), move=move, chain=chain)

    for fault, tolerated in _TOLERATED.items():
        counts = evidence.sampler_statistics.count(fault).astype(np.float32)
        share = counts.mean() / evidence.steps
        details: dict[str, Any] = {"count": counts.sum(), "share": share, "chain": counts.argmax()}
        if fault == Fault.NAN_PROPOSAL:
            details["located"] = np.False_  # For `probes.py` to decide.
        yield check(str(fault.name), DOUBTFUL, share > tolerated, **details)
        yield check(str(fault.name), NOTABLE, (share > 0) & (share <= tolerated), **details)

    yield from evidence.kernel.sampler.report(evidence.states.memory)

    restarted = evidence.restarted
    yield check(
        "restarted", NOTABLE, restarted.any(), count=restarted.sum(), chain=restarted.argmax()
    )
