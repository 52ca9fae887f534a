"""One finding about a finished run."""

from collections.abc import Mapping
from typing import cast

import numpy as np
from jax.typing import ArrayLike

from jmcmc.pytree import Array, Frozen, static

INVALID, DOUBTFUL, NOTABLE, FACT = SEVERITIES = "invalid", "doubtful", "notable", "fact"


class Check(Frozen):
    """A finding about a run. It holds arrays, so that it crosses `jit` and `vmap`.

    Attributes:
        failed: whether the finding applies.
        details: scalars, by name, that fill in its sentence.
        topic: what it is about.
        severity: `"invalid"` raises, and `"doubtful"` warns that the run is not `ok`. `"notable"`
            is a remark in the summary, and `"fact"` a plain line there.
        block: the name of the Gibbs block that it is about, if any.
        sentence: a format string. The built-in topics have their own.
    """

    failed: Array
    details: Mapping[str, ArrayLike]
    topic: str = static()
    severity: str = static()
    block: str = static("")
    sentence: str = static("", repr=False)


def check(
    topic: str, severity: str, failed: ArrayLike, sentence: str = "", **details: ArrayLike
) -> Check:
    return Check(cast(Array, failed), details, topic, severity, sentence=sentence)


def stated(topic: str, severity: str, sentence: str) -> Check:
    """A finding that is known to apply. Its sentence is given verbatim."""
    return check(topic, severity, np.True_, sentence)
