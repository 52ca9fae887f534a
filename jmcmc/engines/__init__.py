"""Engines run one chain's step for many steps and many chains. They know no sampler."""

import functools
from typing import Any

from jax.sharding import Mesh

from jmcmc.engines import fallback, fused, scan, sharded
from jmcmc.engines.fallback import attempt
from jmcmc.engines.job import Engine, Job
from jmcmc.tracing import caches

__all__ = ["Engine", "Job", "attempt", "run"]


def run(job: Job, engine: str = "auto", mesh: Mesh | None = None) -> tuple[Any, Any, Engine]:
    """Do `job`, over `mesh` if there is one, and say which engine did. Call it under `jax.jit`."""
    if engine not in ("auto", "scan", "fused"):
        raise ValueError(f'engine must be "auto", "scan" or "fused", not {engine!r}.')
    if mesh is not None:
        return sharded.run(functools.partial(run, engine=engine), job, mesh)
    caches.count_program()
    if engine == "scan":
        return *scan.run(job), Engine("scan", "asked for")
    try:
        carry, records, how = fused.run(job, fused.default_machine(), engine == "auto")
        return carry, records, Engine("fused", how)
    except fused.Failure as failure:
        if engine == "fused" or fused.is_deferred():
            raise
        reason = fallback.after(failure).reason
    except fused.Unprofitable as objection:
        reason = str(objection)
    except fused.Unsupported as obstacle:
        reason = f"the fused engine does not support {obstacle}"
        if engine == "fused":
            raise ValueError(f'Cannot use engine="fused": {reason}. Use engine="auto".') from None
    return *scan.run(job), Engine("scan", reason)
