"""What a run has done so far, and who keeps it. `checkpoint/` has a keeper that writes files."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.core.kernel import Kernel
from jmcmc.core.state import State
from jmcmc.engines import Engine
from jmcmc.run.result import Result
from jmcmc.run.tally import Tally


class Warm(NamedTuple):
    """What warm-up carries. All but `kernel` has a leading chain axis.

    Attributes:
        spread: positions further out, to go on from if the chains shared a start.
        anchor: positions that the chains should have forgotten by the first draw.
        restarted: which chains were taken out of a mode with no mass.
    """

    kernel: Kernel
    states: State
    notes: Any
    spread: Any
    anchor: Any
    restarted: Any
    faults: Any


class Drawn(NamedTuple):
    """What drawing carries. `running` sums up the draws, if they are not stored."""

    states: State
    tally: Tally
    running: Any
    engine: Engine | None


class Keeper:
    """Keeps the records in memory, and nothing else. Records are (draws, info, log-densities)."""

    # How many windows of warm-up, steps of it, and draws have been kept.
    windows = 0
    warm_steps = 0
    count = 0

    def __init__(self, draws: int) -> None:
        self.draws = draws
        self._stored: Any = None

    def resume_warmup(self, fresh: Warm) -> Warm:
        """What to go on from."""
        return fresh

    def add_windows(self, warm: Warm, windows: int, steps: int) -> None:
        """`warm` is where warm-up has got to, after so many windows and steps in all."""

    def resume_drawing(self, fresh: Drawn) -> Drawn:
        """What to go on from."""
        return fresh

    def add_piece(self, drawn: Drawn, records: Any, count: int, sound: bool = True) -> None:
        """Take the first `count` of `records`. Unless `sound`, no run can go on from `drawn`."""
        if count == self.draws or records is None:
            self._stored = records
        else:
            room = self._stored or _room_for(records, self.draws)
            self._stored = _insert(room, records, self.count, count)
        self.count += count

    def records(self) -> Any:
        """All that have been added."""
        return self._stored if self.count == self.draws else first(self._stored, self.count)

    def finish(self, result: Result) -> None:
        """`result` is what the user will get."""


def first(records: Any, count: int) -> Any:
    return jax.tree.map(lambda rows: rows[:, :count], records)


@functools.partial(jax.jit, static_argnames="draws")
def _room_for(records: Any, draws: int) -> Any:
    # Made from the records, so that it is shared between devices as they are.
    return jax.tree.map(
        lambda x: jnp.pad(x[:, :1], [(0, 0), (0, draws - 1)] + [(0, 0)] * (x.ndim - 2)), records
    )


@functools.partial(jax.jit, static_argnames="count", donate_argnames="stored")
def _insert(stored: Any, records: Any, done: Any, count: int) -> Any:
    def insert(rows: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, new[:, :count], done, 1)

    return jax.tree.map(insert, stored, records)
