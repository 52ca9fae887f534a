"""Gather what a run left into a result, with its statistics and its checks."""

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics
from jmcmc.core.check import DOUBTFUL, INVALID, Check, stated
from jmcmc.core.kernel import Kernel
from jmcmc.core.state import Fault
from jmcmc.diagnostics import pytrees
from jmcmc.pytree import PyTree, is_float, is_traced, namespace
from jmcmc.results.result import DrawShape, Result
from jmcmc.run import stopping
from jmcmc.run.checks import assess, immobile, probes, selfcheck
from jmcmc.run.checks.evidence import Evidence
from jmcmc.run.plan import Plan
from jmcmc.run.setup import Setup
from jmcmc.run.state import RunState
from jmcmc.run.storage.memory import first

INTERRUPTED = "interrupted"


def result(
    state: RunState, kernel: Kernel, records: PyTree, count: int, setup: Setup, plan: Plan
) -> Result:
    """The checked result of a run that stopped at `state`, after `count` draws."""
    chains, running, keep = state.chains, state.running, plan.keep
    anchor = None
    if setup.chains >= diagnostics.MANY_CHAINS:
        anchor = jax.tree.leaves(selfcheck.keep_all(keep, chains.anchor) if keep else chains.anchor)
    if running is not None and not is_traced(running):
        running = diagnostics.running.resize(running, count)
    statistics = pytrees.statistics(records and records[0], running, anchor, setup.ranked)
    visited = [chains.anchor, state.first, state.states.position]
    findings = immobile.examine(
        kernel, keep, visited[:0:-1], statistics.sd, state.sampler_statistics
    )
    evidence = Evidence(
        kernel,
        setup.example,
        state.states,
        state.sampler_statistics,
        statistics,
        visited,
        chains.faults | setup.start.faults,
        chains.restarted,
        _continuous(kernel, setup.example, plan),
        namespace(plan.thin).asarray(count * plan.thin, np.float32),
        np.concatenate([np.full(x.size, not is_float(x)) for x in jax.tree.leaves(plan.shape)]),
        setup.start.positions,
        np.array(count, np.float32),
        findings.unused,
    )
    checks = assess(evidence, selfcheck.checks(setup.start, kernel, state, keep) + findings.checks)
    if count < plan.draws:
        text = f"The run was interrupted after {count:,} of {plan.draws:,} draws."
        checks = (stated(INTERRUPTED, DOUBTFUL, text), *checks)
    elif plan.ess:
        checks = (*checks, stopping.reached(statistics, plan.ess, count))
    checked = _result(state, kernel, records, count, plan, statistics, checks)
    checked = checked.replace(keep=keep, request=setup.request)
    if is_traced(checks):
        return _blanked(checked)
    return probes.follow_up(checked, setup.start, state.first)


def before_failure(
    state: RunState, kernel: Kernel, records: PyTree, setup: Setup, plan: Plan
) -> Result | None:
    """The stored draws from before a black box failed and answered +inf, if there are any."""
    if records is None:
        return None
    spoilt = Fault.INFINITE.among(np.asarray(records[1].faults)).any(0)
    count = int(np.append(spoilt, True).argmax())
    if not count:
        return None
    records = first(records, count)
    checks = (stated("black box", INVALID, "The run stopped early, because the black box failed."),)
    statistics = pytrees.statistics(records[0], None)
    return _result(state, kernel, records, count, plan, statistics, checks).replace(
        request=setup.request
    )


def _result(
    state: RunState,
    kernel: Kernel,
    records: PyTree,
    count: int,
    plan: Plan,
    statistics: diagnostics.Statistics,
    checks: tuple[Check, ...],
) -> Result:
    draws, info, logdensity = records or (None, None, None)
    return Result(
        *(draws, info, logdensity, kernel, state.states, state.engine),
        *(statistics, state.sampler_statistics, checks, DrawShape.of(plan.shape), count),
        thin=namespace(plan.thin).asarray(plan.thin, np.uint32),
    )


def _continuous(kernel: Kernel, example: PyTree, plan: Plan) -> np.ndarray:
    if plan.keep is not None:
        return np.zeros(sum(leaf.size for leaf in jax.tree.leaves(plan.shape)), bool)
    pairs = kernel.target.leaves(example)
    return np.concatenate([np.full(leaf.size, not support.is_discrete) for support, leaf in pairs])


def _blanked(result: Result) -> Result:
    """Under a trace nothing can raise, so invalid floating-point draws become NaN."""
    invalid = result.failed(INVALID)
    draws, statistics = jax.tree.map(
        lambda x: jnp.where(invalid, np.nan, x) if is_float(x) else x,
        (result.draws, result.statistics),
    )
    return result.replace(draws=draws, statistics=statistics)
