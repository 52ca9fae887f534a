"""Do work again on the scan engine, if the fused engine fails at any stage of it."""

from collections.abc import Callable
from typing import TypeVar

import jax

from jmcmc.engines.fused import builds, runtime
from jmcmc.engines.fused.scalar import Unsupported
from jmcmc.engines.job import Engine

T = TypeVar("T")
_LONGEST_REASON = 700


def attempt(work: Callable[[str], T], engine: str) -> tuple[T, Engine | None]:
    """`work(engine)`; or `work("scan")`, with the engine to report in place of its own.

    A failure passes through `jax.jit` as an exception, so no cache holds it. One at launch is seen
    only if `work` waits for its results.
    """
    if engine == "scan":
        return work(engine), None
    try:
        with builds.deferred():
            return work(engine), None
    except KeyboardInterrupt:
        runtime.stop_kernels()
        raise
    except (builds.Failure, Unsupported, jax.errors.JaxRuntimeError) as error:
        # No kernel has a callback, so an error from one is the user's own.
        from_callback = (
            isinstance(error, jax.errors.JaxRuntimeError) and "callback" in str(error).lower()
        )
        if engine != "auto" or from_callback:
            raise
        instead = after(error)
    return work("scan"), instead


def after(error: Exception) -> Engine:
    """The engine that runs after `error`."""
    said = " ".join(str(error).removeprefix("INTERNAL: ").split())
    return Engine("scan", f"the fused engine failed: {said[:_LONGEST_REASON]}")
