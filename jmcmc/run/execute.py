"""One run, from its set-up to its result: plan, warm up, draw and judge."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jmcmc import engines
from jmcmc.core import blackbox, caches
from jmcmc.core.callbacks import require_callable
from jmcmc.core.errors import SamplingError, SamplingWarning
from jmcmc.core.pytree import as_arrays, is_traced
from jmcmc.core.seal import frozen, sealed
from jmcmc.core.staging import Staged, is_deferred, stage
from jmcmc.core.target import float_dtype
from jmcmc.engines import Engine
from jmcmc.run import coding, devices, health, judge, measure, selfcheck
from jmcmc.run.checkpoint.saver import saving
from jmcmc.run.draw import Monitor, draw
from jmcmc.run.keeper import Keeper
from jmcmc.run.plan import make_plan
from jmcmc.run.progress import Interrupted, Interruption, bar
from jmcmc.run.result import Result
from jmcmc.run.setup import Setup, Start
from jmcmc.run.warmup import warm_up
from jmcmc.samplers import settings


def run(
    setup: Setup, draws: int, thin: int, keep: Any, store: bool, progress: bool | None
) -> Result:
    """The checked result of a run. Raises if it is invalid and that can be known."""
    draws, thin = settings.whole(draws, "draws"), settings.whole(thin, "thin")
    if setup.warmup + draws * thin >= 2**32 - 1:
        raise ValueError(f"A chain takes under 2**32 steps, but got {draws * thin}. Add chains.")
    if keep is not None:
        require_callable(keep, "keep")
    coded, record, decode = coding.encode(setup, keep)
    if record is not None and not isinstance(record, Staged):
        record = stage(lambda x, f=record: as_arrays(f(x), "What keep returns"), coded.example)
        if not sum(leaf.size for leaf in jax.tree.leaves(record.shape())):
            raise ValueError("keep must return at least one number.")
    key = coded.start.kernel.guard(coded.start.key, coded.example, record)
    coded = coded._replace(start=coded.start._replace(key=key))
    # Under a trace the calls come later, and a black box's failure is raised through XLA.
    eager = not is_deferred((coded.start, record))
    interruption = Interruption()
    caches.trim()

    def on(engine: str) -> Result:
        with blackbox.watching(blackbox.boxes_in(coded.start.kernel) if eager else set()) as watch:
            how = draws, thin, store, progress, watch, interruption, decode
            body = functools.partial(_run, coded._replace(engine=engine), *how)
            result = sealed(body, coded.start, record)
        # Under `grad` alone the verdicts are known, and must still raise or warn.
        return result.replace(checks=frozen(result.checks))

    result, instead = engines.attempt(on, setup.engine)
    if setup.engine == "auto" and setup.checkpoint is None and (said := _mistranslation(result)):
        warnings.warn(f"{said} The run was made again on the scan engine.", SamplingWarning, 3)
        result, instead = on("scan"), Engine("scan", "the fused engine disagreed with JAX")
    if instead:
        result = result.replace(engine=Engine("scan", instead.reason, result.engine.devices))
    if is_traced(result.checks):
        return result
    if result.failed(health.INVALID):
        raise SamplingError(" ".join(result.sentences(health.INVALID)), result)
    if result.draw_count < draws:
        raise Interrupted(result)
    interruption.pass_on(result)
    return result


def _mistranslation(result: Result) -> str:
    """What the fused engine is known to have got wrong, if anything."""
    if is_traced(result.checks):
        return ""
    failed = [c for c in result.checks if c.topic == selfcheck.MISTRANSLATED and c.failed]
    return " ".join(check.sentence.format(**check.details) for check in failed[:1])


def _run(
    setup: Setup,
    draws: int,
    thin: int,
    store: bool,
    progress: bool | None,
    watch: blackbox.Watch,
    interruption: Interruption,
    decode: Callable[[Result], Result],
    start: Start,
    keep: Staged | None,
) -> Result:
    setup, traced = setup._replace(start=start), is_deferred((start, keep))
    if traced and setup.checkpoint is not None:
        raise ValueError(
            "A checkpoint is written as the run goes, which cannot be done under jit, vmap or "
            "shard_map. Call jm.sample outside them: it compiles itself."
        )
    where = devices.choose(setup, traced)
    shape = setup.example if keep is None else keep.shape()
    plan = make_plan(setup, shape, draws, thin, store, bool(progress), where.shards)
    is_quick = not plan.stepwise and plan.capacity == draws and not progress
    if traced or is_quick or not where.leads:
        progress = False
    rehearsal = None
    if store and not traced and setup.checkpoint is None and where.shards == 1:
        size = setup.chains, draws, sum(leaf.size for leaf in jax.tree.leaves(shape))
        rehearsal = measure.rehearse(size, float_dtype(shape), jax.enable_x64.value, setup.ranked)

    with contextlib.ExitStack() as held:
        keeper = Keeper(draws)
        if setup.checkpoint is not None:
            keeper = held.enter_context(saving(setup.checkpoint, setup, plan, keep, where))
        steps_done = keeper.warm_steps + keeper.count * thin
        report = held.enter_context(bar(setup.warmup + draws * thin, steps_done, progress))
        warm, placing = warm_up(setup, plan.stepwise, where, keeper, watch.checking(report))
        if not traced:
            held.enter_context(interruption)
        monitor = Monitor(report, interruption, watch)
        drawn, kept = draw(setup, warm, keep, plan, where, keeper, monitor)
        ending = judge.Ending(warm, drawn, keeper.records(), keeper.count)
        if watch.has_failed(drawn):
            watch.raise_failure(judge.before_failure(ending, plan))
        if rehearsal:
            rehearsal.result()
        if kept is None and keep and ending.records:  # The checkpoint had all the draws.
            kept = jax.tree.map(lambda rows: rows[:, ending.done - 1], ending.records[0])
        checks = selfcheck.checks(placing, drawn, keep, kept, start.steps_taken)
        result = decode(judge.result(ending, setup, plan, keep, placing, checks))
        keeper.finish(result)
    return result
