"""What a folder of format 1 lacks, taken from the arrays that its run would go on from.

Those are listed in the order of a state's leaves: position, log-density, step count, `Info`.
"""

from pathlib import Path

import jax
import numpy as np

from jmcmc.pytree import PyTree, is_float
from jmcmc.run.storage import outline
from jmcmc.run.storage.folder import DRAWS, Saved, reading
from jmcmc.run.storage.ondisk import OnDisk

# Format 1's digests of `keep=None`, under which a draw is a position, and of `logdensity=None`.
_NO_KEEP = "42d13fa1107086d0e009152e8b5fcad0566c9a8238ca18494cd66751ae2ee15e"
_NO_MODEL = "4b370369512a6b6fbdd57322bcae26f67a4cd1dfc6e130959cfacfd9eed2c145"
_STATISTICS = dict.fromkeys(("HMC", "MALA"), ("diverging", "n_steps")) | {
    "NUTS": ("diverging", "n_steps", "reached_max_treedepth")
}


def with_positions(saved: Saved) -> Saved:
    """Only a finished run listed its positions. Under `keep`, nothing else tells their tree."""
    facts = saved.facts
    if facts["position"] is not None or facts["identity"]["keep"] != _NO_KEEP:
        return saved
    size = len(jax.tree.leaves(outline.shapes(facts["draw"])))
    leaves = _last_state(saved)[0][-size:]
    found = {f"position/{n}": leaf for n, leaf in enumerate(leaves)}
    return Saved(facts | {"position": facts["draw"]}, saved.arrays | found)


def with_statistics(saved: Saved) -> Saved:
    """It has only a label for each block's sampler, from which the named statistics follow."""
    blocks = []
    for name, label in saved.facts["blocks"]:
        words = label.split(",")[0].split()
        names = {statistic for word in words for statistic in _STATISTICS.get(word, ())}
        blocks.append((name, label, names))
    return Saved(saved.facts | {"blocks": blocks}, saved.arrays)


def check_draws(path: Path, saved: Saved, draws: PyTree, logdensity: np.ndarray | OnDisk) -> None:
    """With no checksums to go by, the draws must end where the chains stand, and have no blanks."""
    leaves, (positions, last) = jax.tree.leaves(draws), _last_state(saved)
    ends = [] if last is None else [(logdensity, last)]
    if saved.facts["identity"]["keep"] == _NO_KEEP:
        ends += zip(leaves, positions, strict=True)
    has_finite_mean = np.isfinite(saved.arrays.get("statistics/mean", np.nan)).all()
    in_memory = [leaf for leaf in leaves if isinstance(leaf, np.ndarray) and is_float(leaf)]
    with reading(path / DRAWS):
        if any(array[:, -1].tobytes() != end.tobytes() for array, end in ends):
            raise ValueError("its last draws are not where this run's chains stopped")
        if has_finite_mean and any(np.isnan(leaf).any() for leaf in in_memory):
            raise ValueError("some draws are blank, as when a file is an older copy")


def _last_state(saved: Saved) -> tuple[list[np.ndarray], np.ndarray | None]:
    """The leaves up to the position's last, and the log-density. Warm-up's begin with a kernel."""
    stage = "drawn/" if saved.facts["progress"][-1] else "warm/"
    leaves = [saved.arrays[name] for name in saved.facts["arrays"] if name.startswith(stage)]
    dtypes = [leaf.dtype.name for leaf in leaves]
    count_and_info = ["uint32", "bool", "float32", "int32", "uint16"]
    end = next(n for n in range(len(leaves)) if dtypes[n : n + 5] == count_and_info)
    if saved.facts["identity"]["model"] == _NO_MODEL:
        return leaves[:end], None
    return leaves[: end - 1], leaves[end - 1]
