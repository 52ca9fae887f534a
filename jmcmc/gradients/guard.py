"""Refuse a derivative that a moving jump would make wrong. The value itself is never in doubt."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import PyTree, is_traced
from jmcmc.core.seal import frozen, is_varied
from jmcmc.gradients import jumps
from jmcmc.gradients.change import change
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.reweight import end_to_end

SENTENCES = {
    "wall": (
        "The log-density has a hidden bound that moves past the draws as the parameters change, so "
        "the derivative would be wrong. Declare it with support=, as in jm.interval(0, theta)."
    ),
    "ledge": (
        "The log-density has a jump that moves past the draws as the parameters change, so the "
        "derivative would be wrong. Smooth the jump, as with jax.nn.sigmoid, or sample in "
        "coordinates where it and the support stand still, without transport."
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
    leaves = jax.tree.leaves(model)
    varied = tuple(number for number, leaf in enumerate(leaves) if is_varied(leaf))
    if not varied or all(support.is_discrete for support, _ in model.target.leaves(draws)):
        return statistic, dict.fromkeys(SENTENCES, np.False_)
    # Unless a derivative is taken, nothing reads the search, and the compiler drops it.
    moves = _search(frozen(model), draws, varied, transport)
    whole, found = _spoil(statistic.whole, [leaves[number] for number in varied], moves)
    for kind, sentence in SENTENCES.items():
        if not is_traced(found) and found[kind]:
            raise ValueError(sentence)
    return statistic._replace(whole=whole), found


@functools.partial(jax.jit, static_argnames=("varied", "transport"))
def _search(
    model: jumps.Model, draws: PyTree, varied: tuple[int, ...], transport: bool
) -> dict[str, jax.Array]:
    lines = jumps.Lines.among(model.target, end_to_end(draws))
    return {
        "wall": jumps.moving_walls(model, lines, varied, transport),
        "ledge": jumps.moving_ledges(model, lines, varied, transport),
        "step": jumps.moving_steps(model, lines, varied, transport),
    }


@jax.jit
def _spoil(whole: PyTree, parameters: list[jax.Array], moves: dict[str, jax.Array]) -> Any:
    """Add a zero, whose derivatives are NaN in the parameters that move a jump."""
    sums = [array.sum().real for array in parameters]
    spoilers = jnp.where(jnp.stack(list(moves.values())).any(0), np.nan, 0)
    terms = (x * spoiler for x, spoiler in zip(sums, spoilers, strict=True))
    zero = jnp.expm1(change(sum(terms, jnp.zeros(()))))
    found = {
        kind: jnp.stack(list(map(_if_differentiated, sums, flags))).any()
        for kind, flags in moves.items()
    }
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), whole), found


@jax.custom_jvp
def _if_differentiated(x: jax.Array, flag: jax.Array) -> jax.Array:
    return flag & False


@_if_differentiated.defjvp
def _while_differentiated(primals: Any, tangents: Any) -> Any:
    return primals[1], np.zeros((), jax.dtypes.float0)
