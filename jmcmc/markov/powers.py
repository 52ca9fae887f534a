"""Where a dense chain is after t steps, by repeated squaring.

Rows are rescaled after each product, or their rounding errors would double with each square.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jmcmc.markov.arrays import (
    Array,
    constant,
    largest,
    loop,
    loop_while,
    normalize,
    numeric,
)
from jmcmc.pytree import is_traced, namespace
from jmcmc.tracing.scans import stable_scan

_MOST_DOUBLINGS = 120


@numeric
def advance(matrix: Array, laws: Array, steps: Any) -> Array:
    """`laws` times the matrix to the power `steps`."""
    xp = namespace(matrix)
    if xp is np and steps * laws.size <= matrix.size:  # Stepping is cheaper than one square.
        return loop(steps, lambda _, laws: laws @ matrix, laws)
    digits = int(steps).bit_length() if xp is np else np.iinfo(steps.dtype).max.bit_length()

    def take_digit(digit: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        laws, power = state
        odd = (steps >> digit) & 1 == 1
        return xp.where(odd, normalize(laws @ power), laws), normalize(power @ power)

    return loop(digits, take_digit, (laws, matrix))[0] * xp.where(steps >= 0, 1, np.nan)


@stable_scan()
def at_times(
    advance: Callable[..., Array],
    measure: Callable[..., Array],
    matrix: Any,
    laws: Array,
    times: Array,
) -> Array:
    """`measure` of `laws` advanced by each of `times`."""
    if is_traced((matrix, laws, times)):
        found = jax.lax.map(lambda time: measure(advance(matrix, laws, time)), times.ravel())
    else:
        distinct, places = np.unique(times, return_inverse=True)
        measured = []
        for wait in np.diff(distinct, prepend=0):
            laws = advance(matrix, laws, wait)
            measured.append(measure(laws))
        found = np.stack(measured)[places.ravel()]
    return found.reshape(times.shape + found.shape[1:])


def total_variation(laws: Array, law: Array) -> Array:
    """The largest total variation distance from one of `laws` to `law`."""
    return largest(abs(laws - law).sum(-1)) / 2


@numeric
def mixing_time(matrix: Array, laws: Array, law: Array, epsilon: ArrayLike) -> Array:
    """The fewest steps that bring all of `laws` within `epsilon` of `law`; infinite if none do."""
    xp = namespace(matrix)
    matrix, laws, law, epsilon = map(constant, (matrix, laws, law, epsilon))
    zero = xp.zeros((), matrix.dtype)

    def far(laws: Array) -> Array:
        return total_variation(laws, law) > epsilon

    def double(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, power, doublings = state
        return power, normalize(power @ power), doublings + 1

    def leap(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Take the longest power of two that stays far, or else the one step that arrives."""
        laws, time = state
        power, _, doublings = loop_while(
            lambda state: far(laws @ state[1]) & (state[2] <= _MOST_DOUBLINGS),
            double,
            (matrix, matrix, zero),
        )
        longer = time + 2 ** xp.maximum(doublings - 1, 0)
        time = xp.where(doublings > _MOST_DOUBLINGS, np.inf, longer)
        # A leap too short to change the time in floating point ends the search.
        return xp.where(time == state[1], law, normalize(laws @ power)), time

    _, time = loop_while(lambda state: far(state[0]) & (state[1] < np.inf), leap, (laws, zero))
    return xp.where(xp.isfinite(total_variation(laws, law)), time, np.nan)
