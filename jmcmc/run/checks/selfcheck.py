"""Check the log-density, its gradient and `keep`, as a run computed them, against plain JAX.

Nearly always they agree closely, and programs that the run has compiled anyway show it. Only if
they do not is it worked out how much rounding could explain.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import engines
from jmcmc.core.check import DOUBTFUL, INVALID, Check
from jmcmc.core.kernel import Kernel
from jmcmc.core.state import Coordinates, State
from jmcmc.core.support import Support
from jmcmc.core.target import Target
from jmcmc.diagnostics.pytrees import side_by_side
from jmcmc.pytree import Array, PyTree, is_float, is_traced, namespace
from jmcmc.run.setup import Start
from jmcmc.run.state import RunState
from jmcmc.tracing.rounding_error import nudged, with_errors
from jmcmc.tracing.staging import Staged, calls_python

MISTRANSLATED = "mistranslated"
_DENSITY, _GRADIENT, _KEEP = "the log-density", "the log-density's gradient", "keep"
# Enough for the share below to mean two chains.
_MOST_CHAINS = 16
# Rounding can upset an ill-conditioned function at a point or two, but not at many.
_TOLERATED_SHARE = 0.1
# Differences too small to matter: in a log-density; as a share of a gradient; and as a share of
# the range over the chains of what `keep` returns.
_HARMLESS_DENSITY, _HARMLESS_GRADIENT, _HARMLESS_KEEP = 0.02, 0.01, 1e-3
# Multiples of the two estimates of rounding error, and how many evaluations the second takes.
_ROUNDINGS, _SCATTERS, _TRIALS = 16, 4, 5
_STALE = (
    "state.logdensity is not the log-density at state.position, in chain {chain}. Your sampler's "
    "step must keep it up to date: return state.replace(position=new, logdensity=target(new)), or "
    "use jm.accept."
)

Values = dict[str, PyTree]  # by quantity, with a leading chain axis


def checks(start: Start, kernel: Kernel, state: RunState, keep: Staged | None) -> tuple[Check, ...]:
    """Checks of the chains' last states, and of what the run recorded there."""
    states, is_fused = state.states, state.engine == "fused"
    has_user_class = kernel.signature is not None
    # A density that calls Python may be noisy, and each call may cost.
    may_be_stale = has_user_class and (is_fused or not calls_python(kernel.target.logdensity))
    if not (is_fused or may_be_stale):
        return ()
    keep = keep if is_fused else None
    found = _first_chains(_of_states(states) | ({_KEEP: state.kept} if keep else {}))
    positions = _first_chains(states.position)
    plain = None
    if not is_traced((kernel, found)):
        again = start.chains_at(state.adapter, states.position, states.memory)[0].states
        plain = _first_chains(_of_states(again))
        plain |= {_KEEP: keep_all(keep, positions)} if keep else {}
    wrong = _disagreements(kernel, keep, positions, found, plain)
    if not is_fused:
        return (_verdict("stale", _STALE, wrong[_DENSITY]),) if _DENSITY in wrong else ()
    if _GRADIENT not in found and kernel.sampler.traits().uses_gradient:
        # A combinator keeps no gradient in the state, so a small kernel computes one.
        fused, by_jax = _on_both_engines(_gradient, kernel.target, positions)
        found, plain = {_GRADIENT: fused}, plain and {_GRADIENT: by_jax}
        wrong |= _disagreements(kernel, None, positions, found, plain)
    verdicts = []
    if may_be_stale and _DENSITY in wrong:
        # The engine is to blame only if it also gets the log-density wrong without the sampler.
        in_states = wrong[_DENSITY]
        if is_traced(in_states) or in_states.any():
            alone = {_DENSITY: _on_both_engines(Target.__call__, kernel.target, positions)[0]}
            wrong[_DENSITY] = _disagreements(kernel, None, positions, alone, None)[_DENSITY]
        verdicts.append(_verdict("stale", _STALE, in_states & ~wrong[_DENSITY].any()))
    for quantity, chains in wrong.items():
        text = f"The fused engine and JAX compute {quantity} differently, in chain {{chain}}."
        advice = ' Use engine="scan", and please report this.'
        verdicts.append(_verdict(MISTRANSLATED, text + advice, chains))
    return tuple(verdicts)


def _verdict(topic: str, sentence: str, wrong: Array) -> Check:
    severity = INVALID if topic == MISTRANSLATED else DOUBTFUL
    failed, details = wrong.mean() > _TOLERATED_SHARE, {"chain": wrong.argmax()}
    return Check(failed, details, topic, severity, sentence=sentence)


def _disagreements(
    kernel: Kernel, keep: Staged | None, positions: PyTree, found: Values, plain: Values | None
) -> dict[str, Array]:
    """For each quantity, the chains in which `found` is further from JAX's than rounding explains.

    `plain` has JAX's values, if they are at hand.
    """
    found = {name: values for name, values in found.items() if jax.tree.leaves(values)}
    if plain is not None:
        wrong = {name: _differ(name, found[name], plain[name], None) for name in found}
        if not any(chains.any() for chains in wrong.values()):
            return wrong
    if not found:
        return {}
    by_leaf = isinstance(found.get(_GRADIENT), list)
    plain, errors = _with_tolerance(kernel, keep, positions, tuple(found), by_leaf)
    return {name: _differ(name, found[name], plain[name], errors[name]) for name in found}


def _differ(quantity: str, found: PyTree, plain: PyTree, errors: PyTree) -> Array:
    found, plain = side_by_side(found, 1), side_by_side(plain, 1)
    xp = namespace((found, plain))
    found, plain = xp.asarray(found), xp.asarray(plain)
    with np.errstate(all="ignore"):
        finite = xp.where(xp.isfinite(plain), plain, 0)
        if errors is None:
            tolerance = _ROUNDINGS * np.finfo(plain.dtype).eps * abs(finite)
        else:
            tolerance = xp.asarray(side_by_side(errors, 1))
        if quantity == _DENSITY:
            tolerance = tolerance + _HARMLESS_DENSITY
        elif quantity == _GRADIENT:
            tolerance = tolerance + _HARMLESS_GRADIENT * abs(finite).max(0)
        else:
            tolerance = tolerance + _HARMLESS_KEEP * (finite.max(0) - finite.min(0))
        wrong = ~(abs(found - plain) <= tolerance) & ~xp.isnan(tolerance)
    # XLA can lose a maximum's derivative to its own rounding. Scan would then be no better.
    either = xp.isfinite(plain) | (xp.isfinite(found) & (quantity != _GRADIENT))
    return (wrong & either).any(1)


@functools.partial(jax.jit, static_argnames=("quantities", "by_leaf"))
def _with_tolerance(
    kernel: Kernel,
    keep: Staged | None,
    positions: PyTree,
    quantities: tuple[str, ...],
    by_leaf: bool,
) -> tuple[Values, Values]:
    """JAX's values, and how far from them rounding may take another compiler's.

    The gradient is `by_leaf`, or else in unconstrained coordinates, as a sampler caches it.
    """

    def evaluate(trial: jax.Array) -> tuple[Values, Values]:
        def nudge_data(x: jax.Array) -> jax.Array:  # A count must stay whole.
            return jnp.where(x == jnp.round(x), x, nudged(x, trial)) if is_float(x) else x

        logdensity, record = jax.tree.map(nudge_data, (kernel.target.logdensity, keep))
        target = kernel.target.replace(logdensity=logdensity)

        def at(position: PyTree) -> tuple[Values, Values]:
            position = jax.tree.map(
                lambda x, support: nudged(x, trial) if _is_continuous(x, support) else x,
                position,
                target.support,
            )

            def compute(quantity: str) -> PyTree:
                if quantity != _GRADIENT:
                    return target(position) if quantity == _DENSITY else record(position)
                if by_leaf:
                    return _gradient(target, position)
                moved = kernel.sampler.traits().coordinates(target)
                return moved.value_and_gradient(moved.unconstrain(position), position)[1]

            return with_errors(lambda: {quantity: compute(quantity) for quantity in quantities})

        return jax.vmap(at)(positions)

    def tolerance(values: jax.Array, errors: jax.Array) -> jax.Array:
        values = values.astype(errors.dtype)
        scatter = abs(jnp.where(values[1:] == values[0], 0, values[1:] - values[0])).max(0)
        return _ROUNDINGS * errors[0] + _SCATTERS * jnp.where(jnp.isfinite(values[0]), scatter, 0)

    values, errors = jax.lax.map(evaluate, jnp.arange(_TRIALS))
    return jax.tree.map(lambda x: x[0], values), jax.tree.map(tolerance, values, errors)


@jax.jit
def keep_all(keep: Staged, positions: PyTree) -> PyTree:
    return jax.vmap(keep)(positions)


def _of_states(states: State) -> Values:
    gradient = states.cache.gradient if isinstance(states.cache, Coordinates) else None
    return {_DENSITY: states.logdensity} | ({} if gradient is None else {_GRADIENT: gradient})


def _gradient(target: Target, position: PyTree) -> list[jax.Array]:
    """By each continuous leaf, or by none if the density is differentiable in only some."""
    structure, pairs = jax.tree.structure(position), target.leaves(position)
    free = {n: leaf for n, (support, leaf) in enumerate(pairs) if _is_continuous(leaf, support)}

    def logdensity(free: dict[int, jax.Array]) -> jax.Array:
        return target(structure.unflatten(free.get(n, leaf) for n, (_, leaf) in enumerate(pairs)))

    try:
        return list(jax.grad(logdensity)(free).values())
    except (TypeError, ValueError, NotImplementedError):
        return []


@functools.partial(jax.jit, static_argnums=0)
def _on_both_engines(
    function: Callable[..., PyTree], target: Target, positions: PyTree
) -> tuple[PyTree, PyTree]:
    job = engines.Job(lambda target, x, _: (x, function(target, x)), target, positions, 1, 1)
    fused = jax.tree.map(lambda rows: rows[:, 0], engines.run(job)[1])
    return fused, jax.vmap(functools.partial(function, target))(positions)


def _first_chains(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: (x if is_traced(x) else np.asarray(x))[:_MOST_CHAINS], tree)


def _is_continuous(leaf: Array, support: Support) -> bool:
    return is_float(leaf) and not support.is_discrete
