import contextlib
import gc
import sys

import jax
import pytest
from hypothesis import settings

from jmcmc.tracing.scans import stable_scan

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Under `jax_scan3` the tests' own loops would be wrong. jmcmc's must look after themselves."""

    def stable_in_tests(loop):
        def call(*arguments, **options):
            is_own = sys._getframe(1).f_globals["__name__"].startswith(("tests.", "examples."))
            return (stable_scan()(loop) if is_own else loop)(*arguments, **options)

        return call

    if getattr(jax.config, "jax_scan3", False):
        for name in ("scan", "fori_loop", "map"):
            setattr(jax.lax, name, stable_in_tests(getattr(jax.lax, name)))


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk every imported library."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 100)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Thousands of live programs would use up the process's memory mappings."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def compilations():
    """A context that gives a list, with an entry for each program compiled inside it."""

    @contextlib.contextmanager
    def count():
        seen = []

        def listen(event, seconds, **_):
            if event.endswith("backend_compile_duration"):
                seen.append(seconds)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count
