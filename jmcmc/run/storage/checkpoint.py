"""The storage of a run with a checkpoint: it saves as the run goes, and resumes what was saved."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.errors import CheckpointError
from jmcmc.engines import Engine
from jmcmc.pytree import PyTree, is_float
from jmcmc.results.result import Result
from jmcmc.run.devices import Devices
from jmcmc.run.plan import Plan
from jmcmc.run.setup import Setup
from jmcmc.run.state import RunState
from jmcmc.run.storage import carried, folder, report
from jmcmc.run.storage.arrays import Arrays
from jmcmc.run.storage.folder import Saved
from jmcmc.run.storage.memory import Storage, first
from jmcmc.tracing import fingerprint
from jmcmc.tracing.staging import calls_python

# A save is due at this many bytes of draws; or after a second, if saving takes a small share of it.
_SAVE_BYTES = 1 << 24
_SAVE_SECONDS = 1.0
_SAVING_SHARE = 0.02


@contextlib.contextmanager
def saving(path: Path, setup: Setup, plan: Plan, devices: Devices) -> Iterator["Checkpoint"]:
    """Hold the folder for one run. Of several processes, all read it and the first writes."""
    with contextlib.ExitStack() as held:
        checkpoint = _together(devices, lambda: Checkpoint(path, setup, plan, devices, held))
        if len(set(map(tuple, devices.gather(checkpoint.progress)))) > 1:
            raise CheckpointError(f"Every process must see the same {path}, on a shared disk.")
        yield checkpoint


class Checkpoint(Storage):
    """It refuses a folder that holds another run, or a damaged one.

    It takes the lock only after the last check, so that a refusal leaves no file behind.
    """

    def __init__(
        self,
        path: Path,
        setup: Setup,
        plan: Plan,
        devices: Devices,
        held: contextlib.ExitStack,
    ) -> None:
        super().__init__(plan.draws, plan.thin)
        self._path, self._plan, self._devices, self._held = path, plan, devices, held
        self._start = setup.start
        options = {"keep": fingerprint.of_tree(plan.keep), "thin": plan.thin, "store": plan.store}
        self._identity = setup.identity() | options
        self._earlier = folder.read(path)
        self._arrays: Arrays | None = None
        self._waiting: list[PyTree] = []
        self._waiting_bytes = 0
        self._in_memory = False
        if self._earlier is not None:
            facts = self._earlier.facts
            if plan.ess:  # It goes on with the round that it was in.
                self.planned = max(self.planned, facts["planned"])
            self._refuse_another_run(facts)
            self.windows, self.warmup_steps, self.draws = facts["progress"]
            self.thin = report.thin(facts)
            self.final = facts.get("final", facts["verdict"] is not None)
            self._open_arrays(self._earlier)
            if self._arrays is not None and devices.leads:
                self._arrays.verify()
        self._saved_progress = self._earlier and self.progress
        self._due = time.monotonic() + _SAVE_SECONDS

    @property
    def progress(self) -> list[int]:
        return [self.windows, self.warmup_steps, self.draws]

    def resume(self, fresh: RunState) -> RunState:
        names = {"identity": self._identity, "run": fingerprint.of_text(self._identity)}
        self._facts = report.of_plan(self._plan, self._start.kernel, fresh) | names
        self._kept = self._kept_at_start(fresh)
        self._state = fresh if self._earlier is None else self._restored(fresh, self._earlier)
        self._claim()
        if self._earlier is None:
            self._begin()
        return self._state

    def add_windows(self, state: RunState, windows: int, steps: int) -> None:
        self._state, self.windows, self.warmup_steps = state, windows, steps
        if time.monotonic() > self._due:
            self._save()

    def add_chunk(self, state: RunState, records: PyTree, count: int, sound: bool) -> None:
        if not sound:
            return
        self._state = state
        super().add_chunk(state, records if self._in_memory else None, count, sound)
        if self._arrays is not None and self._devices.leads:
            self._waiting.append(first(jax.device_get(records), count))
            self._waiting_bytes += count * self._arrays.row_bytes
        if time.monotonic() > self._due or self._waiting_bytes >= _SAVE_BYTES:
            self._save()

    def extend(self, planned: int) -> None:
        self.planned, self._stored, self._in_memory = planned, None, False

    def begin_again(self, state: RunState, thin: int) -> None:
        super().begin_again(state, thin)
        self._state = state
        _together(self._devices, self._begin)

    def records(self) -> PyTree:
        _together(self._devices, self._save)
        if not self._devices.leads:
            self._open_arrays(folder.read(self._path))
        if self._arrays is None or self._in_memory:
            return super().records()
        draws, *rest = self._arrays.records(jax.device_put)
        return jax.tree.structure(self._plan.shape).unflatten(jax.tree.leaves(draws)), *rest

    def finish(self, result: Result) -> None:
        _together(self._devices, lambda: self._save(result))

    def _begin(self) -> None:
        """Commit a state with no draws. Only after that are an earlier round's files replaced."""
        self._open_arrays(Saved(self._facts | {"progress": self.progress}, {}))
        # Draws that would be read back at the end are held as well, which is quicker.
        self._in_memory = self._arrays is not None and self._arrays.is_small(self.planned)
        self._save()

    def _claim(self) -> None:
        claimed = folder.claimed(self._path, self._earlier)
        _together(self._devices, lambda: self._devices.leads and self._held.enter_context(claimed))

    def _open_arrays(self, saved: Saved | None) -> None:
        if self._plan.store and saved is not None:
            self._arrays = Arrays(self._path, saved)

    def _kept_at_start(self, fresh: RunState) -> dict[str, np.ndarray]:
        """The answers of a `keep` that calls Python, which must be those that were saved."""
        if self._plan.keep is None or not calls_python(self._plan.keep):
            return {}
        kept = carried.flatten("kept", jax.vmap(self._plan.keep)(fresh.states.position))
        if self._earlier is not None:
            before = self._earlier.arrays
            if not all(_agree(now, before[name].view(now.dtype)) for name, now in kept.items()):
                self._refuse(["keep"], self._earlier.facts)
        return kept

    def _save(self, result: Result | None = None) -> None:
        if not self._devices.leads or (self._saved_progress == self.progress and result is None):
            return
        began = time.monotonic()
        facts, arrays = report.of_progress(self._start.kernel, self._state)
        ending = Saved({}, {}) if result is None else report.of_result(result)
        facts = (
            self._facts
            | facts
            | ending.facts
            | {"progress": self.progress, "planned": self.planned}
            | {"thin": self.thin, "final": self.final}
        )
        arrays |= ending.arrays | carried.flatten("state", self._state) | self._kept
        try:
            if self._arrays is not None and self._waiting:
                self._arrays.append(self._waiting, self.planned)
            checksums = {} if self._arrays is None else self._arrays.checksums
            folder.write(self._path, Saved(facts, arrays | checksums))
        except OSError as error:
            error.add_note(f"What {self._path} had saved is safe. Make the same call to carry on.")
            raise
        self._waiting, self._waiting_bytes, self._saved_progress = [], 0, self.progress
        now = time.monotonic()
        self._due = now + max(_SAVE_SECONDS, (now - began) / _SAVING_SHARE)

    def _restored(self, fresh: RunState, earlier: Saved) -> RunState:
        restored = carried.restore("state", fresh, earlier.arrays)
        if restored is None:
            raise CheckpointError(
                f"{self._path} was written by {earlier.facts['versions']}, whose samplers keep "
                "another state. Install that to carry on, or open the run with jm.load."
            )
        # A Python function's code cannot be compared, so compare its answers.
        kernel, states = self._start.kernel, restored.states
        if calls_python(kernel.target.logdensity):
            now = self._start.chains_at(self._start.adapter, states.position, states.memory)[
                0
            ].states.logdensity
            if not _agree(now, states.logdensity):
                self._refuse(["model"], earlier.facts)
        return (
            restored._replace(engine=Engine(*earlier.facts["engine"])) if self.draws else restored
        )

    def _refuse_another_run(self, facts: dict[str, Any]) -> None:
        if facts["format"] < folder.FORMAT:
            raise CheckpointError(
                f"{self._path} has format {facts['format']}, which does not record enough to show "
                f"that this is the same run. It was written by {facts['versions']}: install that "
                "to carry it on. Or open it with jm.load, and give that as init to a run in a new "
                "folder."
            )
        changed = [
            part for part, now in self._identity.items() if facts["identity"].get(part) != now
        ]
        if not changed and self._plan.most_thin is None and report.thin(facts) != self.thin:
            changed = ["thin"]  # The default call has raised it.
        if changed:
            self._refuse(changed, facts)
        if (count := facts["progress"][-1]) > self.planned:
            raise CheckpointError(
                f"{self._path} already holds {count:,} draws, but draws={self.planned}. Ask for at "
                "least as many, or open it with jm.load."
            )

    def _refuse(self, changed: list[str], facts: dict[str, Any]) -> None:
        then = facts["versions"]
        cause = "" if then == report.versions() else f" It was written by {then}."
        raise CheckpointError(
            f"{self._path} holds a run that differs in its {' and '.join(changed)}.{cause} Make "
            "the same call to carry it on, open it with jm.load, or give this run a new folder."
        )


def _agree(now: np.ndarray | jax.Array, saved: np.ndarray | jax.Array) -> bool:
    """To within rounding."""
    relative = 100 * float(jnp.finfo(now.dtype).eps) if is_float(now) else 0
    return np.allclose(np.asarray(now, float), np.asarray(saved, float), relative, 1e-5, True)


def _together(devices: Devices, action: Callable[[], Any]) -> Any:
    """Every process does `action`, and none goes on unless all have succeeded."""
    failed = True
    try:
        value, failed = action(), False
    finally:
        any_failed = devices.gather(failed).any()
    if any_failed:
        raise CheckpointError("Another process could not use the checkpoint, and has said why.")
    return value
