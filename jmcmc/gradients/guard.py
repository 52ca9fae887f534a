"""Refuse a derivative that a moving jump would make wrong. The value itself is never in doubt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import PyTree, is_traced
from jmcmc.core.seal import is_varied
from jmcmc.gradients import jumps
from jmcmc.gradients.change import change
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.reweight import end_to_end

SENTENCES = {
    "wall": (
        "The log-density has a hidden bound that moves past the draws as the parameters change, so "
        "the derivative would be wrong. Declare it with support=, as in jm.interval(0, theta)."
    ),
    "step": (
        "f has a step that moves past the draws as the parameters change, so the derivative would "
        "be wrong. Smooth the step, as with jax.nn.sigmoid, or sample in coordinates where it and "
        "the support stand still, without transport."
    ),
}


def guard(
    statistic: Jackknife, model: jumps.Model, draws: PyTree, transport: bool
) -> tuple[Jackknife, dict[str, Any]]:
    """`statistic`, with a NaN derivative where a jump moves; and which kinds of jump did so.

    Outside `jit` and `vmap` it raises instead. With `transport`, every jump moves.
    """
    varied = tuple(n for n, leaf in enumerate(jax.tree.leaves(model)) if is_varied(leaf))
    if not varied or all(support.is_discrete for support, _ in model.target.leaves(draws)):
        return statistic, dict.fromkeys(SENTENCES, np.False_)
    whole, found = _guard(statistic.whole, model, draws, varied, transport)
    for kind, sentence in SENTENCES.items():
        if not is_traced(found) and found[kind]:
            raise ValueError(sentence)
    return statistic._replace(whole=whole), found


@functools.partial(jax.jit, static_argnames=("varied", "transport"))
def _guard(
    whole: PyTree, model: jumps.Model, draws: PyTree, varied: tuple[int, ...], transport: bool
) -> tuple[PyTree, dict[str, jax.Array]]:
    """Unless a derivative is taken, nothing reads the search, and the compiler drops it."""
    still = jax.lax.stop_gradient(model)
    lines = jumps.Lines.among(still.target, end_to_end(draws))
    walls = jumps.moving_walls(still, lines, varied, transport)
    steps = jumps.moving_steps(still, lines, varied, transport)
    sums = [jax.tree.leaves(model)[number].sum().real for number in varied]
    spoilers = jnp.where(walls | steps, np.nan, 0)
    zero = jnp.expm1(change(sum(x * spoiler for x, spoiler in zip(sums, spoilers, strict=True))))
    found = {
        kind: jnp.stack(list(map(_if_differentiated, sums, flags))).any()
        for kind, flags in {"wall": walls, "step": steps}.items()
    }
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), whole), found


@jax.custom_jvp
def _if_differentiated(x: jax.Array, flag: jax.Array) -> jax.Array:
    return flag & False


@_if_differentiated.defjvp
def _while_differentiated(primals: Any, tangents: Any) -> Any:
    return primals[1], np.zeros((), jax.dtypes.float0)
