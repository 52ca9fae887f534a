"""Tests for your own samplers and conditionals. Each raises `AssertionError` if it fails."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random, settings
from jmcmc.core.check import DOUBTFUL
from jmcmc.core.errors import SamplingError
from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import Sampler, moves
from jmcmc.diagnostics.pytrees import side_by_side
from jmcmc.pytree import PyTree, as_arrays, entry_name, take
from jmcmc.run.execute import run
from jmcmc.run.setup import prepare
from jmcmc.samplers.conditional import Conditional
from jmcmc.tracing.scans import stable_scan

_MOST_PAIRED = 12


@stable_scan()
def check_invariance(
    key: ArrayLike,
    kernel: Kernel,
    exact: Callable[[jax.Array], PyTree],
    *,
    steps: int = 5,
    samples: int = 20_000,
    level: float = 1e-5,
) -> float:
    """Check that `kernel` leaves its target invariant, and that it moves.

    Exact draws, after a few steps, must be distributed like fresh ones (Gandy and Scott 2020,
    "Unit testing for MCMC and other Monte Carlo methods"). Two-sample tests compare each entry,
    the products of pairs of the first few, and the log-density.

    Args:
        key: a JAX key.
        kernel: from `jm.kernel` or `jm.warmup`.
        exact: `exact(key)` is one exact draw from the kernel's target.
        steps: how many to take from each draw.
        samples: how many draws.
        level: the chance that a right kernel fails.

    Returns:
        The p-value, corrected for the number of comparisons.
    """
    from scipy import stats

    key, samples = random.as_key(key), settings.whole(samples, "samples", least=100)

    def trial(chain: jax.Array) -> Any:
        start, fresh = (
            kernel.init(as_arrays(exact(random.fold(key, n, chain)), "exact")) for n in (0, 1)
        )
        end = jax.lax.fori_loop(
            0,
            settings.whole(steps, "steps"),
            lambda n, state: kernel(random.fold(key, 2 + n, chain), state),
            start,
        )
        return start.position, (end.position, end.logdensity), (fresh.position, fresh.logdensity)

    start, end, fresh = jax.device_get(jax.jit(jax.vmap(trial))(jnp.arange(samples)))
    before, after, expected = (side_by_side(x, 1) for x in (start, end[0], fresh[0]))
    names = [entry_name(take(start, 0), n) for n in range(after.shape[1])]
    stuck = (before == after).all(0) & (np.ptp(before, axis=0) > 0)
    if stuck.any():
        raise AssertionError(f"The kernel never moved {names[stuck.argmax()]}.")

    pooled = np.concatenate([after, expected])
    ranks = stats.rankdata(pooled, axis=0) / len(pooled) - 0.5
    features = dict(zip(names, ranks.T, strict=True))
    for i, j in zip(*np.triu_indices(min(len(names), _MOST_PAIRED)), strict=True):
        features[f"{names[i]} with {names[j]}"] = ranks[:, i] * ranks[:, j]
    if end[1] is not None:
        # Rounded, so that last digits cannot split a discrete target's ties.
        features["the log-density"] = np.round(np.concatenate([end[1], fresh[1]]), 2)
    p_values = {}
    for name, values in features.items():
        halves = values[:samples], values[samples:]
        tests = (
            stats.ks_2samp(*halves, method="asymp"),
            stats.mannwhitneyu(*halves, method="asymptotic"),
        )
        p_values[name] = (
            1.0 if np.ptp(values) == 0 else np.nan_to_num([t.pvalue for t in tests]).min()
        )
    worst = min(p_values, key=p_values.__getitem__)
    p_value = min(1.0, 2 * len(p_values) * float(p_values[worst]))
    if p_value < level:
        raise AssertionError(
            f"The kernel does not leave its target invariant: the distribution of {worst} changed "
            f"in {steps} steps (p = {p_value:.1g})."
        )
    return p_value


@stable_scan()
def check_conditionals(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler,
    *,
    support: PyTree = None,
    chains: int = 64,
    steps: int = 1000,
) -> None:
    """Check that each `Conditional` in `sampler` draws from `logdensity`'s own conditional.

    It needs no exact draws. This is the check that warm-up makes, with more chains, and so with
    more power. The other arguments are those of `jm.sample`.
    """
    setup = prepare(key, logdensity, init, sampler, support, chains, steps, "auto")
    tested = moves(setup.start.kernel.tuned(setup.start.adapter).sampler)
    parts = [(name, part) for name, part in tested if isinstance(part, Conditional)]
    if not parts or logdensity is None:
        raise ValueError("check_conditionals needs a logdensity, and a sampler with a Conditional.")
    if unchecked := [name for name, part in parts if part.mismatch is None]:
        raise ValueError(
            f"Declare the support of the integers in block {unchecked[0]} to check it."
        )
    try:
        result = run(setup, 8, progress=False)
    except SamplingError as error:
        if error.result is None:
            raise
        raise AssertionError(str(error)) from None
    checks = tuple(check for check in result.checks if check.topic == "mismatch")
    if problems := result.replace(checks=checks).sentences(DOUBTFUL):
        raise AssertionError(" ".join(problems))
