"""One run, from its set-up to its result, on the fused engine or failing that on scan."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from jmcmc import engines
from jmcmc.core import blackbox, settings
from jmcmc.core.callbacks import require_callable
from jmcmc.core.check import INVALID
from jmcmc.core.errors import GradientStartError, SamplingError, SamplingWarning
from jmcmc.engines import Engine
from jmcmc.pytree import is_traced
from jmcmc.results.result import Result
from jmcmc.run import conclude, devices, packing
from jmcmc.run.checks import selfcheck
from jmcmc.run.loop import Monitor
from jmcmc.run.plan import Chosen, make_plan, require_countable
from jmcmc.run.progress import Bar, Interrupted, Interruption
from jmcmc.run.rounds import Rounds
from jmcmc.run.setup import Setup, Start
from jmcmc.run.storage.checkpoint import saving
from jmcmc.run.storage.folder import as_folder
from jmcmc.run.storage.memory import Storage
from jmcmc.tracing import caches
from jmcmc.tracing.no_gradients import stop_gradients, without_gradients
from jmcmc.tracing.staging import Staged, is_deferred


class _Options(NamedTuple):
    """How to record and watch a run. `decode` turns its result into the user's."""

    draws: int
    ess: int | None
    thin: int | Chosen
    store: bool
    progress: bool | None
    folder: Path | None
    interruption: Interruption
    decode: Callable[[Result], Result]


def run(
    setup: Setup,
    draws: int,
    thin: int | Chosen = 1,
    keep: packing.Keep | None = None,
    store: bool = True,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    ess: int | None = None,
) -> Result:
    """The checked result of a run. Raises if it is invalid and that can be known."""
    folder = None if checkpoint is None else as_folder(checkpoint)
    draws = settings.whole(draws, "draws")
    thin = thin if isinstance(thin, Chosen) else settings.whole(thin, "thin")
    if ess is not None:
        ess = settings.whole(ess, "ess")
        draws = max(draws, -(-ess // setup.chains))
    require_countable(setup, draws, 1 if isinstance(thin, Chosen) else thin)
    if keep is not None:
        require_callable(keep, "keep")
    setup, record, decode = packing.packed(setup, keep)
    start = setup.start._replace(
        key=setup.start.kernel.guard(setup.start.key, setup.example, record)
    )
    # Under a trace the calls come later, and a black box's failure is raised through XLA.
    boxes = set() if is_deferred((start, record)) else blackbox.boxes_in(start.kernel)
    options = _Options(draws, ess, thin, store, progress, folder, Interruption(), decode)
    caches.trim()

    def on(engine: str) -> Result:
        with blackbox.watching(boxes) as watch:
            body = functools.partial(_run, setup._replace(engine=engine), options, watch)
            try:
                result = without_gradients(body, start, record)
            except GradientStartError:
                # Leapfrog is right under any force. This one is slower, so it comes second.
                result = without_gradients(
                    body, start._replace(kernel=start.kernel.dropping_nan()), record
                )
        # Under `grad` alone the verdicts are known, and must still raise or warn.
        return result.replace(checks=stop_gradients(result.checks))

    result, instead = engines.attempt(on, setup.engine)
    if setup.engine == "auto" and folder is None and (said := _mistranslation(result)):
        warnings.warn(f"{said} The run was made again on the scan engine.", SamplingWarning, 3)
        result, instead = on("scan"), Engine("scan", "the fused engine disagreed with JAX")
    if instead:
        result = result.replace(engine=Engine("scan", instead.reason, result.engine.devices))
    if is_traced(result.checks):
        return result
    if result.failed(INVALID):
        raise SamplingError(" ".join(result.sentences(INVALID)), result)
    if any(check.topic == conclude.INTERRUPTED for check in result.checks):
        raise Interrupted(result)
    options.interruption.pass_on(result)
    return result


def _mistranslation(result: Result) -> str:
    """What the fused engine is known to have got wrong, if anything."""
    if is_traced(result.checks):
        return ""
    failed = [c for c in result.checks if c.topic == selfcheck.MISTRANSLATED and c.failed]
    return " ".join(check.sentence.format(**check.details) for check in failed[:1])


def _run(
    setup: Setup, options: _Options, watch: blackbox.Watch, start: Start, keep: Staged | None
) -> Result:
    draws, ess, thin, store, progress, folder, interruption, decode = options
    setup, traced = setup._replace(start=start), is_deferred((start, keep, thin))
    if traced and folder is not None:
        raise ValueError(
            "A checkpoint is written as the run goes, which cannot be done under jit, vmap or "
            "shard_map. Call jm.sample outside them: it compiles itself."
        )
    if traced and ess is not None:
        raise ValueError(
            "ess= lets the draws decide their own number, which cannot be done under jit, vmap or "
            "shard_map. Call jm.sample outside them, or give draws= and thin= instead."
        )
    where = devices.choose(setup, traced)
    plan = make_plan(
        setup, keep, draws, ess, thin, store, bool(progress), bool(folder), where.shards
    )
    with contextlib.ExitStack() as held:
        storage = Storage(draws, plan.thin)
        if folder:
            storage = held.enter_context(saving(folder, setup, plan, where))
        bar = held.enter_context(Bar(progress if where.leads else False))
        rounds = Rounds(setup, plan, where, Monitor(bar, interruption, watch), decode)
        if traced:
            return rounds.traced(storage)
        if store and folder is None and where.shards == 1 and jax.default_backend() != "cpu":
            rounds.compile_ahead()
        return rounds.eager(storage)
