"""Keep `lax.scan` right while jmcmc traces, when the user has switched on `jax_scan3`.

Up to JAX 0.12, that scan cannot be batched or differentiated in reverse, ignores `reverse`, and
under `jit` returns its first carry. A JAX with no such setting is left alone.
"""

import contextlib
import threading
from collections.abc import Iterator

import jax

_SETTING = "jax_scan3"
_lock = threading.Lock()
_open_calls = 0
_was_on = False


@contextlib.contextmanager
def stable_scan() -> Iterator[None]:
    """A context, or a decorator, for a public call. The last to leave restores the setting."""
    global _open_calls, _was_on
    with _lock:
        _open_calls += 1
        if getattr(jax.config, _SETTING, False):
            _was_on = True
            jax.config.update(_SETTING, False)
    try:
        yield
    finally:
        with _lock:
            _open_calls -= 1
            if _was_on and not _open_calls:
                _was_on = False
                jax.config.update(_SETTING, True)
