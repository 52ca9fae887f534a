"""The keeper of a run with a checkpoint: it saves as the run goes, and resumes what was saved."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jmcmc.core.errors import CheckpointError
from jmcmc.core.staging import Staged
from jmcmc.engines import Engine
from jmcmc.run import identity
from jmcmc.run.checkpoint import carried, folder, report
from jmcmc.run.checkpoint.arrays import Arrays
from jmcmc.run.checkpoint.folder import Saved
from jmcmc.run.devices import Devices
from jmcmc.run.keeper import Drawn, Keeper, Warm, first
from jmcmc.run.plan import Plan
from jmcmc.run.result import Result
from jmcmc.run.setup import Setup
from jmcmc.run.warmup import place

# A chunk ends at this many bytes of draws; or after a second, if saving takes a small share of it.
_CHUNK_BYTES = 1 << 24
_CHUNK_SECONDS = 1.0
_SAVING_SHARE = 0.02


@contextlib.contextmanager
def saving(
    path: Path, setup: Setup, plan: Plan, keep: Staged | None, devices: Devices
) -> Iterator["Saver"]:
    """Hold the folder for one run. Of several processes, all read it and the first writes."""
    with contextlib.ExitStack() as held:
        _together(devices, lambda: devices.leads and held.enter_context(folder.claimed(path)))
        saver = _together(devices, lambda: Saver(path, setup, plan, keep, devices))
        if len(set(map(tuple, devices.gather(saver.progress)))) > 1:
            raise CheckpointError(f"Every process must see the same {path}, on a shared disk.")
        yield saver


class Saver(Keeper):
    """Making one refuses a folder that holds another run, or a damaged one."""

    def __init__(
        self, path: Path, setup: Setup, plan: Plan, keep: Staged | None, devices: Devices
    ) -> None:
        super().__init__(plan.draws)
        self._path, self._plan, self._devices = path, plan, devices
        options = {"keep": identity.of_tree(keep), "thin": plan.thin, "store": plan.store}
        self._identity = identity.of_setup(setup) | options
        self._earlier = folder.read(path)
        self._arrays: Arrays | None = None
        self._drawn: Drawn | None = None
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        self._in_memory = False
        if self._earlier is not None:
            self._refuse_another_run(self._earlier.facts)
            self.windows, self.warm_steps, self.count = self._earlier.facts["progress"]
            self._open_arrays(self._earlier.facts)
            if self._arrays is not None and devices.leads:
                self._arrays.verify()
        self._saved_progress = self._earlier and self.progress
        self._due = time.monotonic() + _CHUNK_SECONDS

    @property
    def progress(self) -> list[int]:
        return [self.windows, self.warm_steps, self.count]

    def resume_warmup(self, fresh: Warm) -> Warm:
        self._fresh = self._warm = fresh
        self._facts = report.of_plan(self._plan, fresh) | {"identity": self._identity}
        if self._earlier is None:
            self._open_arrays(self._facts)
            # Draws that would be read back at the end are held as well, which is quicker.
            self._in_memory = self._arrays is not None and self._arrays.is_small(self.draws)
            self._save()
        else:
            self._warm = self._restored("warm", fresh, self._earlier)
        return self._warm

    def add_windows(self, warm: Warm, windows: int, steps: int) -> None:
        self._warm, self.windows, self.warm_steps = warm, windows, steps
        if time.monotonic() > self._due:
            self._save()

    def resume_drawing(self, fresh: Drawn) -> Drawn:
        if self._earlier is None or not self.count:
            return fresh
        drawn = self._restored("drawn", fresh, self._earlier)
        self._drawn = drawn._replace(engine=Engine(*self._earlier.facts["engine"]))
        return self._drawn

    def add_piece(self, drawn: Drawn, records: Any, count: int, sound: bool = True) -> None:
        if not sound:
            return
        self._drawn = jax.block_until_ready(drawn)
        super().add_piece(drawn, records if self._in_memory else None, count)
        if self._arrays is not None and self._devices.leads:
            self._waiting.append(first(jax.device_get(records), count))
            self._waiting_bytes += count * self._arrays.row_bytes
        if time.monotonic() > self._due or self._waiting_bytes >= _CHUNK_BYTES:
            self._save()

    def records(self) -> Any:
        _together(self._devices, self._save)
        if not self._devices.leads:
            self._open_arrays(self._facts)
        if self._arrays is None or self._in_memory:
            return super().records()
        draws, *rest = self._arrays.records(jax.device_put)
        return jax.tree.structure(self._plan.shape).unflatten(jax.tree.leaves(draws)), *rest

    def finish(self, result: Result) -> None:
        _together(self._devices, lambda: self._save(result))

    def _open_arrays(self, facts: dict[str, Any]) -> None:
        if self._plan.store:
            self._arrays = Arrays(self._path, facts["records"], facts["chains"], self.count)

    def _save(self, result: Result | None = None) -> None:
        if not self._devices.leads or (self._saved_progress == self.progress and result is None):
            return
        began = time.monotonic()
        facts, arrays = report.of_progress(self._warm, self._drawn)
        ending = Saved({}, {}) if result is None else report.of_result(result)
        facts = self._facts | facts | ending.facts | {"progress": self.progress}
        arrays |= ending.arrays | carried.flatten("warm", self._warm)
        arrays |= carried.flatten("drawn", self._drawn)
        try:
            if self._arrays is not None and self._waiting:
                self._arrays.append(self._waiting, self.draws)
            folder.write(self._path, Saved(facts, arrays))
        except OSError as error:
            error.add_note(f"What {self._path} had saved is safe. Make the same call to carry on.")
            raise
        self._waiting, self._waiting_bytes, self._saved_progress = [], 0, self.progress
        now = time.monotonic()
        self._due = now + max(_CHUNK_SECONDS, (now - began) / _SAVING_SHARE)

    def _restored(self, name: str, fresh: Any, earlier: Saved) -> Any:
        restored = carried.restore(name, fresh, earlier.arrays)
        if restored is None:
            raise CheckpointError(
                f"{self._path} was written by {earlier.facts['versions']}, whose samplers keep "
                "another state. Install that to carry on, or open the run with jm.load."
            )
        # A Python function's code cannot be compared, so compare its answers.
        kernel, states = self._fresh.kernel, restored.states
        if identity.calls_python(kernel.target.logdensity):
            now = place(kernel, states.position, np.uint32(0), states.memory)[0].states.logdensity
            if not np.allclose(now, states.logdensity, 100 * np.finfo(now.dtype).eps, 1e-5):
                self._refuse(["model"], earlier.facts)
        return restored

    def _refuse_another_run(self, facts: dict[str, Any]) -> None:
        changed = [part for part, now in self._identity.items() if facts["identity"][part] != now]
        if changed:
            self._refuse(changed, facts)
        if (count := facts["progress"][-1]) > self.draws:
            raise CheckpointError(
                f"{self._path} already holds {count:,} draws, but draws={self.draws}. Ask for at "
                "least as many, or open it with jm.load."
            )

    def _refuse(self, changed: list[str], facts: dict[str, Any]) -> None:
        then = facts["versions"]
        cause = "" if then == report.versions() else f" It was written by {then}."
        raise CheckpointError(
            f"{self._path} holds a run that differs in its {' and '.join(changed)}.{cause} Make "
            "the same call to carry it on, open it with jm.load, or give this run a new folder."
        )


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
