"""One diagnostic at a time, from every draw.

Each takes draws shaped (chain, draw, ...) and returns the trailing shape. A quantity that is
constant or not finite gives NaN. So do fewer than 4 draws a chain, except in `nested_rhat`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.diagnostics import moments, series
from jmcmc.diagnostics.backend import (
    Array,
    Backend,
    Formula,
    as_draws,
    difference,
    dispatch,
    is_wide_integer,
)
from jmcmc.diagnostics.stored import Stored
from jmcmc.pytree import on_host


def rhat(draws: ArrayLike) -> Array:
    """Rank-normalised split R-hat: the larger of its bulk and folded forms. Aim for under 1.01."""
    return _evaluate(_each_quantity(Stored.rhat), draws)


def ess_bulk(draws: ArrayLike) -> Array:
    """The effective sample size of the rank-normalised draws."""
    return _evaluate(_each_quantity(Stored.ess_bulk), draws)


def ess_tail(draws: ArrayLike) -> Array:
    """The smaller of the effective sample sizes of the 5% and the 95% quantile."""
    return _evaluate(_each_quantity(Stored.ess_tail), draws)


def ess_mean(draws: ArrayLike) -> Array:
    """The effective sample size of the mean."""
    return _evaluate(_each_quantity(Stored.ess_mean), draws)


def mcse(draws: ArrayLike) -> Array:
    """The Monte Carlo standard error of the mean."""
    return _evaluate(_each_quantity(Stored.mcse), draws)


def nested_rhat(draws: ArrayLike, superchains: int | ArrayLike) -> Array:
    """R-hat for many short chains, in groups that shared a start (Margossian et al. 2024).

    `superchains` is a number of equal groups of consecutive chains, or a group id for each chain.
    One draw a chain is enough.
    """
    draws = as_draws(draws)
    return _evaluate(_nested_rhat, draws, _groups(superchains, np.shape(draws)[0]))


def _groups(superchains: Any, chains: int) -> np.ndarray:
    """The chains' indices, with a row for each superchain."""
    if isinstance(superchains, jax.core.Tracer):
        raise TypeError(
            "superchains decides array shapes, so it cannot be traced. Close over it, as in "
            "jax.jit(lambda draws: nested_rhat(draws, superchains))."
        )
    ids = np.asarray(superchains)
    if ids.ndim == 0 and ids.dtype.kind in "iu" and 0 < ids <= chains:
        ids = np.arange(chains) * ids // chains
    sizes = np.unique_counts(ids).counts
    if ids.shape != (chains,) or len(sizes) < 2 or sizes.min() != sizes.max():
        raise ValueError(
            f"superchains must divide the {chains} chains into two or more groups of one size, "
            f"as a count or as an id for each chain, but got {superchains!r}."
        )
    return np.argsort(ids, kind="stable").reshape(len(sizes), -1)


def _evaluate(function: Callable[..., Array], draws: Any, *more: Array) -> Array:
    draws = as_draws(draws)
    chains, count, *shape = draws.shape
    flat = draws.reshape(chains, count, math.prod(shape))
    if is_wide_integer(flat) and not on_host(flat):  # NumPy takes them as float64.
        flat = difference(jnp, flat, flat[:1, :1], jnp.result_type(float))
    return dispatch(function, flat, *more).reshape(shape)[()]


@functools.cache  # The same function each time, so that jit finds its compiled program.
def _each_quantity(formula: Callable[[Stored], Array]) -> Formula:
    def of_rows(backend: Backend, rows: Array) -> Array:
        xp = backend.xp
        if rows.shape[-1] < series.FEWEST_DRAWS or not rows.size:
            return xp.full(len(rows), xp.nan, rows.dtype)
        return xp.where(series.varies(xp, rows), formula(Stored(backend, rows)), xp.nan)

    return lambda backend, draws: backend.by_quantity(of_rows, draws)


def _nested_rhat(backend: Backend, draws: Array, groups: Array) -> Array:
    pooled = moments.pool(backend.xp, moments.chain_moments(backend, draws))
    return moments.nested_scale_reduction(backend.xp, pooled, groups[None], draws.shape[1])
