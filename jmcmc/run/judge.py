"""Gather what a run left into a result, with its statistics and its verdicts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, is_float, is_traced
from jmcmc.core.staging import Staged
from jmcmc.core.state import Fault
from jmcmc.run import health, immobile, measure, probes
from jmcmc.run.keeper import Drawn, Warm, first
from jmcmc.run.plan import Plan
from jmcmc.run.result import Layout, Result
from jmcmc.run.setup import Setup


class Ending(NamedTuple):
    """Where a run stopped, after `done` draws."""

    warm: Warm
    drawn: Drawn
    records: Any
    done: int


def result(
    ending: Ending,
    setup: Setup,
    plan: Plan,
    keep: Staged | None,
    placing: Kernel,
    earlier: tuple[health.Check, ...] = (),
) -> Result:
    """`placing` is the kernel that started the chains. `earlier` are checks made already."""
    warm, drawn, records, count = ending
    states, running = drawn.states, drawn.running
    faults = warm.faults | setup.start.faults
    anchor = None
    if setup.chains >= diagnostics.MANY_CHAINS:
        anchor = jax.tree.leaves(warm.anchor if keep is None else keep_all(keep, warm.anchor))
    if running is not None and not is_traced(running):
        running = diagnostics.running.resize(running, count)
    statistics = measure.statistics(records and records[0], running, anchor, setup.ranked)
    visited = [warm.anchor, warm.states.position, states.position]
    findings = immobile.examine(warm.kernel, keep, visited[:0:-1], statistics.sd, drawn.tally)
    evidence = health.Evidence(
        warm.kernel,
        setup.example,
        states,
        drawn.tally,
        statistics,
        visited,
        faults,
        warm.restarted,
        _continuous(warm.kernel, setup.example, plan.shape, keep),
        count * plan.thin,
        np.concatenate([np.full(x.size, not is_float(x)) for x in jax.tree.leaves(plan.shape)]),
        setup.start.positions,
        count,
        findings.unused,
    )
    checks = health.assess(evidence, earlier + findings.checks)
    if count < plan.draws:
        text = f"The run was interrupted after {count:,} of {plan.draws:,} draws."
        checks = (stated("interrupted", health.DOUBTFUL, text), *checks)
    judged = _result(ending, plan, statistics, checks).replace(keep=keep, request=setup.request)
    if is_traced(checks):
        return _blanked(judged)
    return probes.follow_up(judged, placing, setup.start.key, warm.states.position)


def before_failure(ending: Ending, plan: Plan) -> Result | None:
    """The stored draws from before a black box failed and answered +inf, if there are any."""
    if ending.records is None:
        return None
    spoilt = Fault.INFINITE.among(np.asarray(ending.records[1].faults)).any(0)
    count = int(np.append(spoilt, True).argmax())
    if not count:
        return None
    ending = ending._replace(records=first(ending.records, count), done=count)
    text = "The run stopped early, because the black box failed."
    statistics = measure.statistics(ending.records[0], None)
    return _result(ending, plan, statistics, (stated("black box", health.INVALID, text),))


def stated(topic: str, severity: str, sentence: str) -> health.Check:
    """A check that is known to have failed."""
    return health.Check(np.True_, {}, topic, severity, sentence=sentence)


def _result(ending: Ending, plan: Plan, statistics: Any, checks: Any) -> Result:
    draws, info, logdensity = ending.records or (None, None, None)
    states, tally, _, engine = ending.drawn
    assert engine is not None
    kernel, layout = ending.warm.kernel, Layout.of(plan.shape)
    return Result(
        *(draws, info, logdensity, kernel, states, engine),
        *(statistics, tally, checks, layout, ending.done),
    )


@jax.jit
def keep_all(keep: Staged, positions: PyTree) -> PyTree:
    return jax.vmap(keep)(positions)


def _continuous(kernel: Kernel, example: PyTree, shape: PyTree, keep: Any) -> np.ndarray:
    if keep is not None:
        return np.zeros(sum(leaf.size for leaf in jax.tree.leaves(shape)), bool)
    pairs = kernel.target.leaves(example)
    return np.concatenate([np.full(leaf.size, not support.is_discrete) for support, leaf in pairs])


def _blanked(result: Result) -> Result:
    """Under a trace nothing can raise, so invalid floating-point draws become NaN."""
    invalid = result.failed(health.INVALID)
    draws, statistics = jax.tree.map(
        lambda x: jnp.where(invalid, np.nan, x) if is_float(x) else x,
        (result.draws, result.statistics),
    )
    return result.replace(draws=draws, statistics=statistics)
