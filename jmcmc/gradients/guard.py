"""Refuse a derivative that reweighting would get wrong. The value itself is never in doubt.

The checks run in the derivative rule of a primitive. So they cost nothing unless a derivative is
taken, and they know its order and which arrays it is taken in.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jmcmc.gradients import boundaries, jumps
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.lines import Integrand, Lines
from jmcmc.gradients.reach import Reach
from jmcmc.gradients.reweight import end_to_end
from jmcmc.pytree import PyTree, is_traced
from jmcmc.tracing.no_gradients import is_varied, stop_gradients
from jmcmc.tracing.scans import stable_scan

_STAND_STILL = "sample in coordinates where it and the support stand still, without transport."
SENTENCES = {
    "bound": (
        "The log-density has a hidden bound that moves past the draws as the parameters change, so "
        "the derivative would be wrong. Declare it with support=, as in jm.interval(0, theta)."
    ),
    "density jump": (
        "The log-density has a jump that moves past the draws as the parameters change, so the "
        "derivative would be wrong. If it is a bound, declare it with support=. Otherwise remove "
        "it, as by shifting a potential to 0 at its cut-off, interpolating a table, using "
        f"jax.nn.sigmoid or tightening a solver's tolerance, or {_STAND_STILL}"
    ),
    "f jump": (
        "f has a step that moves past the draws as the parameters change, so the derivative would "
        f"be wrong. Smooth the step, as with jax.nn.sigmoid, or {_STAND_STILL}"
    ),
    "kink": (
        "f or the log-density has a kink that moves past the draws as the parameters change. The "
        "first derivative is right, but this higher one would be wrong. Smooth the kink, as with "
        f"jax.nn.softplus, or {_STAND_STILL}"
    ),
    "new outcome": (
        "A discrete value has probability 0 at these parameters and not at nearby ones. No draw "
        "has it, so the derivative would be wrong. Keep the probability above 0, as with logits, "
        "or keep the zeros out of the array that is differentiated."
    ),
    "start": (
        "The parameters reach init, and your own moves may conserve something of it, such as a "
        "total, so the derivative could be wrong. If they do, sample in coordinates where it is "
        "constant, such as shares of the total. If not, put jax.lax.stop_gradient on init."
    ),
    "proposal": (
        "The parameters decide where your proposal wraps round or is cut off, so the space that "
        "the chains explore moves, and the derivative would be wrong. Declare that space with "
        "support=, as in jm.interval(0, length), or sample in units of it. If it does not move, "
        "put jax.lax.stop_gradient on the parameters that the proposal reads."
    ),
}


class _Check(NamedTuple):
    """What the primitive knows besides its operands.

    Attributes:
        structure: that of `(model, reach, draws)`.
        order: how many derivatives have been taken already.
        batch_axes: the operands' axes in each enclosing `vmap`, innermost first.
    """

    structure: Any
    transport: bool
    order: int = 0
    batch_axes: tuple[tuple[int | None, ...], ...] = ()


def guard(
    statistic: Jackknife, model: Integrand, reach: Reach, draws: PyTree, transport: bool
) -> tuple[Jackknife, dict[str, Any], Any]:
    """`statistic`, whose derivative is NaN if it would be wrong; why; and whether one is taken.

    Outside `jit` and `vmap` it raises instead. With `transport`, every jump moves.
    """
    if not any(map(is_varied, jax.tree.leaves((model, reach)))):
        return statistic, dict.fromkeys(SENTENCES, np.False_), np.False_
    whole, flags = _guarded(statistic.whole, model, reach, draws, transport)
    *faults, differentiated = flags
    for sentence, fault in zip(SENTENCES.values(), faults, strict=True):
        if not is_traced(fault) and fault:
            raise ValueError(sentence)
    found = dict(zip(SENTENCES, faults, strict=True))
    return statistic._replace(whole=whole), found, differentiated


@functools.partial(jax.jit, static_argnames="transport")
def _guarded(
    whole: PyTree, model: Integrand, reach: Reach, draws: PyTree, transport: bool
) -> tuple[PyTree, list[jax.Array]]:
    leaves, structure = jax.tree.flatten((model, reach, end_to_end(draws)))
    like = jnp.zeros_like(jax.tree.leaves(whole)[0], np.float32, shape=())
    zero, flags = _guard.bind(like, *leaves, check=_Check(structure, transport))
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), whole), list(flags)


@functools.partial(jax.jit, static_argnames=("check", "varied"))
def _faults(leaves: list[jax.Array], check: _Check, varied: tuple[int, ...]) -> jax.Array:
    """Which of `SENTENCES` holds for which of the `varied` leaves."""
    model, reach, draws = check.structure.unflatten(leaves)
    count = len(jax.tree.leaves(model))
    own = [number for number in varied if number < count]
    found: dict[str, Any] = {}
    if own and not all(support.is_discrete for support, _ in model.target.leaves(draws)):
        search = model, Lines.among(model.target, draws), own, check.transport
        density, f = jumps.density_jumps(*search, check.order), jumps.f_jumps(*search, check.order)
        if check.order:
            found["kink"] = density | f
        else:
            found = {
                "bound": boundaries.moving_bounds(*search),
                "density jump": density,
                "f jump": f,
            }
    if own and not check.order:
        found["new outcome"] = boundaries.new_outcomes(model, draws, own)

    table = jnp.zeros((len(SENTENCES), len(varied)), bool)
    for kind, flags in found.items():
        table = table.at[list(SENTENCES).index(kind), : len(own)].set(flags)
    starts, folded = reach.faults([count + n in varied for n in range(len(jax.tree.leaves(reach)))])
    marks = jax.tree.structure(model).unflatten([n in own for n in range(count)])
    declared = any(jax.tree.leaves(marks.target.support))
    for kind, flags in ("start", starts), ("proposal", [x and not declared for x in folded]):
        row = [flags[number - count] for number in varied[len(own) :]]
        table = table.at[list(SENTENCES).index(kind), len(own) :].set(np.array(row, bool))
    return table


@stable_scan()
def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, check: _Check) -> Any:
    zero, flags = _guard.bind(*primals, check=check)
    unflagged = ad.Zero(jax.typeof(flags).to_tangent_aval())
    varied = tuple(n for n, tangent in enumerate(tangents[1:]) if type(tangent) is not ad.Zero)
    if not varied:
        return [zero, flags], [ad.Zero(jax.typeof(zero).to_tangent_aval()), unflagged]

    def spoil(operands: tuple[Any, ...], steps: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        faults = _faults(list(operands[1:]), check._replace(batch_axes=()), varied)
        factors = jnp.where(faults.any(0), np.nan, 0)
        terms = [step.sum().real * factor for step, factor in zip(steps, factors, strict=True)]
        return jnp.append(faults.any(1), True), jnp.asarray(sum(terms), zero.dtype)

    for axes in check.batch_axes:
        spoil = jax.vmap(spoil, (axes, tuple(axes[1 + n] for n in varied)))
    found, tangent = spoil(stop_gradients(tuple(primals)), tuple(tangents[1 + n] for n in varied))
    # Through these two zeros, a further derivative is checked for jumps and for kinks.
    higher, more = _guard.bind(*primals, check=check._replace(order=check.order + 1))
    return [zero, flags | found | more], [tangent * (1 + zero + higher), unflagged]


def _batched(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], *, check: _Check) -> Any:
    if all(axis is None for axis in axes):
        return _guard.bind(*operands, check=check), (None, None)
    like = batching.bdim_at_front(operands[0], axes[0], axis_data.size)
    check = check._replace(batch_axes=(*check.batch_axes, (0, *axes[1:])))
    return _guard.bind(like, *operands[1:], check=check), (0, 0)


def _blank(like: Any, *_: Any, check: _Check) -> list[jax.Array]:
    return [jnp.zeros_like(like), jnp.zeros_like(like, bool, (*like.shape, len(SENTENCES) + 1))]


def _blank_types(like: Any, *_: Any, check: _Check) -> list[Any]:
    flags = like.update(shape=(*like.shape, len(SENTENCES) + 1), dtype=np.dtype(bool))
    return [like, flags]


# A zero shaped like its first operand, and flags: one for each sentence, and one for a derivative.
_guard = core.Primitive("jmcmc_guard")
_guard.multiple_results = True
_guard.def_impl(_blank)
_guard.def_abstract_eval(_blank_types)
mlir.register_lowering(_guard, mlir.lower_fun(_blank))
batching.fancy_primitive_batchers[_guard] = _batched
ad.primitive_jvps[_guard] = _jvp
