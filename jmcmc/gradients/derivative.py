"""A derivative with its own error bar."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.callbacks import require_callable
from jmcmc.gradients.estimate import Estimate, EstimateWarning, reported
from jmcmc.pytree import PyTree
from jmcmc.tracing.scans import stable_scan

# Reverse mode takes two passes for each group of draws, and there are about this many.
_MOST_FORWARD = 32


def derivative(
    function: Callable[..., Estimate], *, jacobian: Callable[..., Any] | None = None
) -> Callable[..., Estimate]:
    """Like `jax.jacobian`, from a function that returns an `Estimate` to another that does.

    The new `value` is the derivative in the first argument, and `stderr` is its standard error.
    Apply it twice for second derivatives. For a gradient alone, `jax.grad` is cheaper.

    Args:
        function: `function(parameters, ...)`, which returns an `Estimate`.
        jacobian: `jax.jacfwd` or `jax.jacrev`. Left out, it goes by the number of parameters.

    >>> def spread(sd):
    ...     return jm.expectation(jax.random.key(0), jnp.square, lambda x: -(x / sd) ** 2 / 2, 0.0)
    >>> slope = derivative(spread)(1.5)
    >>> bool(abs(slope.value - 3) < 4 * slope.stderr)
    True
    """
    require_callable(function, "What jm.derivative differentiates")

    @functools.wraps(function)
    @stable_scan()
    def differentiated(parameters: PyTree, *arguments: Any, **options: Any) -> Estimate:
        def statistic(parameters: PyTree) -> tuple[PyTree, Estimate]:
            estimate = function(parameters, *arguments, **options)
            if not isinstance(estimate, Estimate):
                raise TypeError(
                    f"jm.derivative needs a function that returns an Estimate, but got a "
                    f"{type(estimate).__name__}. For a function of its value, use estimate.map."
                )
            return estimate.jackknife._replace(shares=None), estimate

        transform = jacobian or _cheapest(parameters)
        with warnings.catch_warnings(action="ignore", category=EstimateWarning):
            slopes, estimate = transform(statistic, has_aux=True)(parameters)
        seen = estimate.replace(evidence=estimate.evidence._replace(hidden=np.False_))
        return reported(seen.with_statistic(slopes._replace(shares=estimate.jackknife.shares)))

    return differentiated


def _cheapest(parameters: PyTree) -> Callable[..., Any]:
    if jnp.isscalar(parameters) and jnp.issubdtype(jnp.result_type(parameters), jnp.floating):
        return _slope
    few = sum(map(np.size, jax.tree.leaves(parameters))) <= _MOST_FORWARD
    return jax.jacfwd if few else jax.jacrev


def _slope(function: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """`jax.jacfwd` in one number, without the `vmap` inside which the sampler compiles anew."""
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),), has_aux=has_aux)[1:]
