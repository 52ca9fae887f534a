import contextlib
import gc

import jax
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
