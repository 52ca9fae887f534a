"""What the suites share: the options, their defaults on each kind of device, and the runner."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.job import Job
from benchmarks.runner import Runner

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    runner: Runner
    gpu: bool
    seeds: int | None
    cap: float | None
    chains: Sequence[int] | None
    draws: int | None
    models: Sequence[str] | None
    samplers: Sequence[str] | None
    engines: Sequence[str] | None
    jmcmc_only: bool
    nutpie_python: str
    references: Path

    def by_device(self, chosen: T | None, cpu: T, gpu: T) -> T:
        """The user's choice, or else the default here."""
        return chosen or (gpu if self.gpu else cpu)

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.models or name in self.models]

    def job(
        self,
        task: str,
        library: str,
        arguments: dict[str, Any],
        seeds: int = 5,
        slow: bool = False,
        bar: float = 0,
    ) -> Job:
        """A `slow` job has twice the cap. Timed runs queue for a GPU, so few are repeated there."""
        cap = self.cap or (6 if self.gpu else 20) * (2 if slow else 1)
        patience = 0.7 if self.gpu and not self.seeds else cap if library == "jmcmc" else 5
        libraries = ("pymc", library) if library == "nutpie" else ("jax", library)
        return Job(task, arguments, libraries, self.seeds or seeds, cap, patience, bar)
