"""What a loaded run has in place of its sampler."""

from collections.abc import Iterable
from typing import Any, NoReturn

from jmcmc.core.pytree import PyTree, static
from jmcmc.core.sampler import Sampler
from jmcmc.core.target import Target


class Recalled(Sampler):
    """It can say what each block's sampler was, and cannot move."""

    descriptions: tuple[tuple[str, str], ...] = static()
    lines: tuple[str, ...] = static(())
    had_supports: bool = static(False)

    def parts(self) -> dict[str, Sampler]:
        return {name: Recalled((("", text),)) for name, text in self.descriptions if name}

    def describe(self) -> str:
        return self.descriptions[0][1]

    def remarks(self, memory: Any) -> Iterable[str]:
        return self.lines

    def promote(self, target: Target, position: PyTree) -> NoReturn:
        raise TypeError(
            "A run from jm.load has no model, and so no kernel. For the tuned kernel, make its "
            "jm.sample call again with the same checkpoint=, which draws nothing new."
        )
