"""Moves that compute their own acceptance ratio, as in Metropolis et al. (1953)."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.adaptation import StepSize
from jmcmc.core import callbacks, random, settings
from jmcmc.core.accept import accept_ratio
from jmcmc.core.sampler import Sampler, Traits
from jmcmc.core.state import State
from jmcmc.core.target import Target, float_dtype, scalar
from jmcmc.pytree import Array, PyTree, namespace
from jmcmc.tracing.staging import Staged

Function = Callable[..., Any]


class RatioMetropolis(Sampler):
    """Moves that compute their own acceptance ratio, such as from a local change in energy.

    Args:
        move: `move(key, x)` returns a proposal and the log of its acceptance ratio. To propose
            `x.at[index].set(value)` without copying `x`, it returns `(index, value, log ratio)`.
        scale: a step size, which is passed on as `move(key, x, scale=...)`.
        max_scale: in place of that, have warm-up tune the scale up to this limit, such as half of
            a periodic box. It may be `jnp.inf` if a long enough step is always rejected.
        acceptance: the rate that tuning aims for.
    """

    move: Function
    scale: jax.Array | None
    max_scale: jax.Array | None
    acceptance: jax.Array

    def __init__(
        self,
        move: Function,
        scale: ArrayLike | None = None,
        *,
        max_scale: ArrayLike | None = None,
        acceptance: ArrayLike = 0.35,
    ) -> None:
        callbacks.require_callable(move, "move")
        if scale is not None and max_scale is not None:
            raise ValueError("Give a scale to keep, or a max_scale to tune one, but not both.")
        if scale is not None or max_scale is not None:
            callbacks.require_keywords(move, "move", "scale")
        elif _needs_scale(move):
            raise ValueError("move takes a scale. Give scale=, or max_scale= to have it tuned.")
        if isinstance(max_scale, float) and max_scale == np.inf:
            max_scale = np.finfo(np.float32).max
        vars(self).update(
            move=move,
            scale=settings.positive_scalar(scale, "scale"),
            max_scale=settings.positive_scalar(max_scale, "max_scale"),
            acceptance=settings.rate(acceptance, "acceptance"),
        )

    def adapter(self) -> StepSize | None:
        if self.max_scale is None or self.scale is not None:
            return None
        return StepSize("scale", self.acceptance, maximum=self.max_scale)

    def traits(self) -> Traits:
        def as_move(whole: PyTree, key: jax.Array, value: PyTree) -> PyTree:
            return _call(self.move, whole, key, value, self._example_scale(value))

        proposal = self.move if isinstance(self.move, Staged) else as_move
        return Traits(
            type(self).__name__, reads_density=False, compares_densities=False, proposal=proposal
        )

    def _example_scale(self, position: PyTree) -> Array | None:
        scaled = self.scale is not None or self.max_scale is not None
        return np.ones((), float_dtype(position)) if scaled else None

    def bind(self, target: Target, position: PyTree) -> Self:
        def checked(move: Function) -> Function:
            def call(whole: PyTree, key: jax.Array, value: PyTree, scale: Array | None) -> Any:
                new, log_ratio, index = _call(move, whole, key, value, scale)
                old = value if index is None else value[index]
                return callbacks.conform(new, old, "RatioMetropolis's move"), log_ratio, index

            return call

        examples = target.whole(position), random.example(), position, self._example_scale(position)
        bound = self.replace(move=callbacks.stage_once(self.move, checked, *examples))
        if self.scale is None or self.max_scale is None:
            return bound
        # A scale from an earlier run may have been tuned under another traced limit.
        limited = namespace((self.scale, self.max_scale)).minimum(self.scale, self.max_scale)
        return bound.replace(scale=limited.astype(self.scale.dtype))

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        old = state.position
        scale = None if self.scale is None else jnp.asarray(self.scale, float_dtype(old))
        new, log_ratio, index = self.move(target.whole(old), random.fold(key, 0), old, scale)
        if index is None:
            log_ratio = jnp.where(target.contains(new), log_ratio, -np.inf)
            state = accept_ratio(key, state, state.replace(position=new), log_ratio)
        else:
            old = jnp.asarray(old)
            alike = target.support.is_entrywise and not any(
                np.ndim(bound) for bound in jax.tree.leaves(target.support)
            )
            inside = target.contains(new if alike else old.at[index].set(new))
            pair = state.replace(position=old[index]), state.replace(position=new)
            state = accept_ratio(key, *pair, jnp.where(inside, log_ratio, -np.inf))
            state = state.replace(position=old.at[index].set(state.position))
        return state.replace(logdensity=target(state.position))


def _needs_scale(move: Function) -> bool:
    later = list(inspect.signature(move).parameters.values())[2:]
    return any(item.name == "scale" and item.default is item.empty for item in later)


def _call(
    move: Function, whole: PyTree, key: jax.Array, value: PyTree, scale: Array | None
) -> tuple[PyTree, jax.Array, Any]:
    """The new value, the log ratio, and the index that the value is for, if not for all."""
    options = {} if scale is None else {"scale": scale}
    returned = callbacks.with_position(move, 2)(whole, key, value, **options)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise TypeError(
            "move must return a pair, (proposal, log acceptance ratio), or (index, value, log "
            "acceptance ratio)."
        )
    index, new, log_ratio = returned if len(returned) == 3 else (None, *returned)
    if len(returned) == 3:
        parts = index if isinstance(index, tuple) else (index,)
        whole_numbers = all(
            isinstance(part, int | np.integer | np.ndarray | jax.Array)
            and jnp.issubdtype(jnp.result_type(part), jnp.integer)
            for part in parts
        )
        if not (whole_numbers and isinstance(value, jax.Array)):
            raise TypeError(
                "To return (index, value, log ratio), move needs a position or Gibbs block that is "
                f"one array, and an index of integers, but the index is {index!r}."
            )
    return new, scalar(log_ratio, "move, as its log ratio,", value), index
