"""Bound what a process keeps of the models that it has run.

JAX keeps thousands of programs for each jitted function. One model's take some 14 MB and 200
memory maps, and Linux allows a process 65,530 maps.
"""

import sys

import jax

MOST_PROGRAMS = 150  # A model adds about three: its density, its warm-up and its draws.
# JAX's own caches still keep about 2 MB a model, and the only way to empty them also makes the
# user's functions compile again. So that is done only once in so many times.
TRIMS_A_FULL_CLEARING = 4
_programs = _trims = 0


def count_program() -> None:
    """Note that a program not seen before has been traced."""
    global _programs
    _programs += 1


def trim() -> None:
    """Past the bound, have jmcmc's jitted functions start afresh."""
    global _programs, _trims
    if _programs < MOST_PROGRAMS:
        return
    _programs, _trims = 0, _trims + 1
    if _trims % TRIMS_A_FULL_CLEARING == 0:
        jax.clear_caches()
    for name, module in list(sys.modules.items()):
        if name.startswith("jmcmc."):
            for value in list(vars(module).values()):
                if isinstance(value, _JITTED):
                    value.clear_cache()  # type: ignore[attr-defined]


_JITTED = type(jax.jit(trim))
