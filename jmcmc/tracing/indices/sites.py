"""The places in a jaxpr where the user's code indexes an array."""

import dis
import functools
import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jmcmc.tracing import jaxprs

# The numbers of the equations, and of their inner programs, that lead to an equation.
Path = tuple[int, ...]
SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
SLICES = ("dynamic_slice", "dynamic_update_slice")

_JAX = os.path.join(os.path.dirname(jax.__file__), "")
_JMCMC = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "")
# JAX's files that only pass the user's index on. In its other folders, the index is JAX's own.
_INDEXING = ("numpy/indexing.py", "numpy/array_methods.py", "lax/slicing.py", "ops/scatter.py")
_MODE_KEYWORDS = {"mode", "fill_value"}
_Mode = jax.lax.GatherScatterMode


class Frame(NamedTuple):
    code: CodeType
    offset: int


@dataclass(frozen=True)
class Site:
    """An equation that takes windows of shape `window` from an array of this `shape`.

    Attributes:
        callers: the frames that led to it, innermost first, from the first that is not JAX's.
        within: the names of the functions of JAX that lie between those and it.
    """

    name: str
    mode: Any
    shape: tuple[int, ...]
    window: tuple[int, ...]
    callers: list[Frame]
    within: frozenset[str]

    def fits(self, columns: dict[int, np.ndarray]) -> bool:
        """Whether all these starts, by axis, are in range."""
        return all(
            column.min(initial=0) >= 0 and column.max(initial=0) <= self.last_start(axis)
            for axis, column in columns.items()
        )

    def last_start(self, axis: int) -> int:
        return max(self.shape[axis] - self.window[axis], 0)

    @property
    def has_mode(self) -> bool:
        """Whether the caller has said what an index out of range means."""
        if self.mode in (None, _Mode.PROMISE_IN_BOUNDS):
            return False
        if _MODE_KEYWORDS & _keywords(*self.callers[0]):
            return True
        if self.mode == _Mode.CLIP:  # Which is also what `vmap` makes of a slice.
            return self.within.isdisjoint(SLICES)
        return self.name == "gather" and self.within.isdisjoint(("_take", "take_along_axis"))

    @property
    def is_in_library(self) -> bool:
        return _is_installed(self.callers[0])

    @property
    def wraps(self) -> bool:
        """Whether negative indices count from the end."""
        wrapping = (*SLICES, "_gather", "_take", "take_along_axis", "_scatter_update")
        return not self.within.isdisjoint(wrapping) and "_segment_update" not in self.within

    @property
    def consequence(self) -> str:
        if self.mode != _Mode.FILL_OR_DROP:
            return "use the nearest entries"
        return "read a filler" if self.name == "gather" else "drop the update"

    @property
    def line(self) -> str:
        """The innermost line that is the user's own, or else the library's."""
        own = (frame for frame in self.callers if not (_is_installed(frame) or _is_ours(frame)))
        code, offset = next(own, self.callers[0])
        number = next(line for _, end, line in code.co_lines() if offset < end) or 0
        text = linecache.getline(code.co_filename, number).strip()
        return f"{code.co_filename}:{number}" + (f", `{text}`" if text else "")


def find(jaxpr: core.Jaxpr) -> dict[Path, Site]:
    return dict(_search(jaxpr, (), ()))


def window_of(equation: core.JaxprEqn) -> tuple[int, ...]:
    """The shape of what one index reads or writes."""
    operand, *rest = (atom.aval.shape for atom in equation.invars)  # type: ignore[attr-defined]
    if "slice_sizes" in equation.params:
        return equation.params["slice_sizes"]
    if equation.primitive.name == "dynamic_update_slice":
        return rest[0]
    spans, inserted, _, batched, _ = equation.params["dimension_numbers"]
    sizes = (rest[1][axis] for axis in spans)
    return tuple(
        1 if axis in (*inserted, *batched) else next(sizes) for axis in range(len(operand))
    )


def _search(jaxpr: core.Jaxpr, path: Path, outer: tuple[Any, ...]) -> Iterator[tuple[Path, Site]]:
    for number, equation in enumerate(jaxpr.eqns):
        if equation.primitive.name in ("gather", *SCATTERS, *SLICES):
            if site := _site(equation, (equation, *outer)):
                yield (*path, number), site
        elif not jaxprs.is_array_function(equation):
            for place, inner in enumerate(jaxprs.inner_jaxprs(equation)):
                yield from _search(inner.jaxpr, (*path, number, place), (equation, *outer))


def _site(equation: Any, nested: tuple[Any, ...]) -> Site | None:
    """`None` if JAX or jmcmc chose the index. A traceback ends at the enclosing equation."""
    tracebacks = [each.source_info.traceback for each in nested if each.source_info.traceback]
    frames = [Frame(*pair) for each in tracebacks for pair in zip(*each.raw_frames(), strict=True)]
    first = next((n for n, frame in enumerate(frames) if not _passes_on(frame)), None)
    if first is None or _is_ours(frames[first]):
        return None
    within = frozenset(frame.code.co_name for frame in frames[:first])
    name, mode = equation.primitive.name, equation.params.get("mode")
    shape = equation.invars[0].aval.shape
    return Site(name, mode, shape, window_of(equation), frames[first:], within)


def _passes_on(frame: Frame) -> bool:
    """Whether this frame only carries its caller's indexing out."""
    file = frame.code.co_filename
    if not file.startswith(_JAX):
        return os.path.basename(file) == "contextlib.py"
    folder, _, rest = file.removeprefix(_JAX).replace(os.sep, "/").partition("/")
    is_machinery = "/" not in rest or rest.startswith("interpreters/")
    return folder == "_src" and (rest in _INDEXING or (is_machinery and rest != "random.py"))


def _is_ours(frame: Frame) -> bool:
    return frame.code.co_filename.startswith((_JAX, _JMCMC))


def _is_installed(frame: Frame) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(frame.code.co_filename.split(os.sep))


@functools.lru_cache(maxsize=256)
def _keywords(code: CodeType, offset: int) -> frozenset[Any]:
    """The keywords of the call at `offset`. A jaxpr does not show whether a default was given."""
    *before, _ = (step for step in dis.get_instructions(code) if step.offset <= offset)
    loaded = next(step for step in reversed(before) if step.opname != "PRECALL")
    names = code.co_consts[loaded.arg or 0] if loaded.opname in ("KW_NAMES", "LOAD_CONST") else ()
    return frozenset(names if isinstance(names, tuple) else ())
