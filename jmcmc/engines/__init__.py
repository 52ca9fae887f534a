"""Engines run one chain's step for many steps and many chains. They know no sampler."""

from typing import Any

from jmcmc.engines import scan
from jmcmc.engines.job import Engine, Job

__all__ = ["Engine", "Job", "run"]


def run(job: Job, engine: str = "auto") -> tuple[Any, Any, Engine]:
    """Do `job`, and say which engine did. Call it under `jax.jit`."""
    return *scan.run(job), Engine("scan", "asked for")
