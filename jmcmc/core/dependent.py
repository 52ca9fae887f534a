"""A support whose bounds are functions of other leaves, as for b ~ Uniform(0, a)."""

from collections.abc import Sequence
from typing import Any, ClassVar

from jmcmc.core.support import Support
from jmcmc.pytree import static
from jmcmc.tracing.staging import Staged


class Dependent(Support):
    """Numbers in `given(position)`, which reads no dependent leaf of this `rank` or higher.

    Only a `Target` sees the whole position, so only its coordinates follow the bounds. To all else
    this is the real line, and so the log-density itself must be minus infinity outside them.
    """

    given: Staged
    rank: int = static()
    is_entrywise: ClassVar[bool] = False

    def check(self, name: str, leaf: Any) -> None:
        pass

    def __repr__(self) -> str:
        return "Dependent()"


def in_order(pairs: Sequence[tuple[Support, Any]]) -> list[tuple[int, Dependent]]:
    """The dependent supports among a target's leaves, numbered, each after those that it reads."""
    found = [(n, support) for n, (support, _) in enumerate(pairs) if isinstance(support, Dependent)]
    return sorted(found, key=lambda pair: pair[1].rank)
