"""Check what the fused engine computed against plain JAX."""

from typing import Any

import numpy as np

from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import namespace
from jmcmc.core.state import Fault
from jmcmc.run.judge import Ending
from jmcmc.run.setup import Setup
from jmcmc.run.warmup import place


def checked(ending: Ending, setup: Setup, placing: Kernel) -> Ending:
    """`ending`, with a fault for each chain whose last state JAX computes differently."""
    warm, states = ending.warm, ending.drawn.states
    if ending.drawn.engine != "fused" or states.logdensity is None:
        return ending
    again, _ = place(placing, states.position, setup.start.steps_taken, states.memory)
    faults = _with_mistranslation(warm.faults, states.logdensity, again.states.logdensity)
    return ending._replace(warm=warm._replace(faults=faults))


def _with_mistranslation(faults: Any, fused: Any, plain: Any) -> Any:
    """Rounding can upset an ill-conditioned density at a point or two, but not at many."""
    xp = namespace((faults, fused, plain))
    faults, fused, plain = map(xp.asarray, (faults, fused, plain))
    with np.errstate(invalid="ignore"):
        agree = abs(fused - plain) <= 0.02 + 1e3 * np.finfo(plain.dtype).eps * abs(plain)
    wrong = ~agree & (xp.isfinite(fused) | xp.isfinite(plain))
    return faults | (wrong & (wrong.mean() > 0.1)) * np.uint16(Fault.MISTRANSLATED)
