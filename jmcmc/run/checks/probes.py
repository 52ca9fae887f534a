"""Follow up a suspect run by evaluating the density again. That needs concrete values."""

import jax
import numpy as np

from jmcmc.core import random
from jmcmc.core.blackbox import boxes_in
from jmcmc.core.check import Check
from jmcmc.core.state import State
from jmcmc.core.support import Real
from jmcmc.pytree import PyTree, take
from jmcmc.results.result import Result
from jmcmc.run.setup import Start

# These only bound the time spent on a run that is already not ok.
_MOST_PROBED = 16
_DISTANCES = np.array([1e3, 1e6, 1e9])


def follow_up(result: Result, start: Start, first: PyTree) -> Result:
    """`result`, with any NaN proposal located and any improper target named.

    `first` is where the chains were before their first draw.
    """
    checks = []
    for check in result.checks:
        if check.topic == "NAN_PROPOSAL" and check.failed and result.sampler_statistics.before_nan:
            result, located = _locate_nan(
                result, start.key, np.asarray(check.details["chain"]).item()
            )
            check = check.replace(details={**check.details, "located": np.bool_(located)})
        if check.topic == "improper" and not result.ok and result.state.logdensity is not None:
            check = _find_flat(result, start, check, first)
        checks.append(check)
    return result.replace(checks=tuple(checks))


def _locate_nan(result: Result, key: jax.Array, chain: int) -> tuple[Result, bool]:
    """Take the step again, listening to the density."""
    kernel, found = result.kernel, []
    positions, counts = jax.tree.map(np.array, result.sampler_statistics.before_nan)

    def listen(position: PyTree, logdensity: np.ndarray) -> None:
        if np.isnan(logdensity):
            found.append(position)

    def overheard(position: PyTree) -> jax.Array:
        logdensity = kernel.target(position)
        jax.debug.callback(listen, position, logdensity)
        return logdensity

    @jax.jit
    def replay(position: PyTree, count: jax.Array) -> State:
        spy = kernel.replace(target=kernel.target.derived(overheard))
        return spy.advance(random.fold(key, count, chain), spy.start(position).replace(count=count))

    replay(take(positions, chain), counts[chain])
    jax.effects_barrier()
    if found:
        jax.tree.map(lambda rows, row: rows.__setitem__(chain, row), positions, found[-1])
    return result.replace(
        sampler_statistics=result.sampler_statistics.replace(before_nan=(positions, counts))
    ), bool(found)


def _find_flat(result: Result, start: Start, check: Check, first: PyTree) -> Check:
    """Look far out along the entries that wandered most. A proper density has fallen off there."""
    if boxes_in(start.kernel):
        return check  # A simulator may never return from so far away.
    pairs = start.kernel.target.leaves(result.state.position)
    if not any(isinstance(support, Real) for support, _ in pairs):
        return check
    states = jax.device_get(result.state)
    leaves, structure = jax.tree.flatten(states.position)
    supports = [support for support, _ in pairs]
    sizes = np.concatenate(
        [
            abs(leaf.astype(float)).max(0).ravel()
            if isinstance(support, Real)
            else np.zeros(leaf[0].size)
            for support, leaf in zip(supports, leaves, strict=True)
        ]
    )
    ends = zip(leaves, jax.device_get(jax.tree.leaves(first)), strict=True)
    sizes *= np.concatenate([(now != then).any(0).ravel() for now, then in ends])  # Not padding.
    firsts = np.cumsum([0, *(leaf[0].size for leaf in leaves)])

    def holds_up(entry: int, distance: float) -> bool:
        number = int(np.searchsorted(firsts, entry, "right")) - 1
        moved = [np.array(leaf) for leaf in leaves]
        with np.errstate(over="ignore"):
            moved[number].reshape(len(states.count), -1)[:, entry - firsts[number]] += distance
        far, _ = start.chains_at(start.adapter, structure.unflatten(moved), states.memory)
        return bool((np.asarray(far.states.logdensity) >= states.logdensity - 0.01).all())

    for entry in np.argsort(-sizes)[: min(_MOST_PROBED, np.count_nonzero(sizes))]:
        for sign in (1, -1):
            if all(holds_up(entry, sign * far * (1 + sizes[entry])) for far in _DISTANCES):
                return check.replace(failed=np.True_, details={"entry": np.int32(entry)})
    return check
