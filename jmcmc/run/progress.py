"""Cut a run into pieces, so that it can show progress, be interrupted, and fit in memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jmcmc.core.kernel import Kernel
from jmcmc.core.model import Model
from jmcmc.core.pytree import PyTree
from jmcmc.core.staging import Staged

# About a second of work on a CPU, in scalar operations, and the least that one step is worth.
_PIECE_WORK = 10**10
_STEP_OVERHEAD = 2000
_ACCELERATOR_SPEEDUP = 200
_MOST_PIECES = 100
_PIECES_ON_REQUEST = 20

Report = Callable[[int, Any], None]


def pieces_for(kernel: Kernel, example: PyTree, chains: int, steps: int, shown: bool) -> int:
    """How many pieces `steps` should take, judged from shapes so that no run needs timing."""
    parts = jax.tree.leaves(kernel, is_leaf=lambda part: isinstance(part, Staged))
    cost = sum(part.program.cost for part in parts if isinstance(part, Staged))
    cost += kernel.target.cost * isinstance(kernel.target.logdensity, Model)
    cost += 10 * sum(leaf.size for leaf in jax.tree.leaves(example))
    parallel = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_SPEEDUP
    evaluation = max(chains * cost // parallel, _STEP_OVERHEAD)
    work = steps * kernel.sampler.effort(kernel.target, example) * evaluation
    least = _PIECES_ON_REQUEST if shown else 1
    return min(max(math.ceil(work / _PIECE_WORK), least), _MOST_PIECES)


@contextlib.contextmanager
def bar(total: int, progress: bool | None) -> Iterator[Report]:
    """Gives `report(steps, arrays)`, to call with each piece's length and what it returns."""
    if progress is False:
        yield lambda steps, arrays: None
        return
    from tqdm.auto import tqdm  # Slow to import, and short runs never get here.

    options = {"disable": False} if progress else {"disable": None, "delay": 2, "leave": False}
    with tqdm(total=total, unit="step", **options) as shown:

        def report(steps: int, arrays: Any) -> None:
            jax.block_until_ready(arrays)
            shown.update(steps)

        yield report
