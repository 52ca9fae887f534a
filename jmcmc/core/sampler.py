"""The base class of all samplers."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax

from jmcmc.core.model import Coded
from jmcmc.core.pytree import Frozen, PyTree, is_traced
from jmcmc.core.state import Info, State
from jmcmc.core.target import Target


class Window(NamedTuple):
    """Where a window lies in warm-up.

    Attributes:
        start: the fraction of warm-up done before it.
        end: the fraction done after it, which is 1 for the last.
        steps: its length.
        filled: which of the rows of a chain's history it has written.
    """

    start: jax.Array
    end: jax.Array
    steps: jax.Array
    filled: jax.Array


class Verdict(NamedTuple):
    """A sampler's own check of a run. If it `failed`, the run is not `ok`.

    `sentence` says why, and is formatted with `details`, which are scalar arrays.
    """

    topic: str
    failed: Any
    sentence: str
    details: dict[str, Any]


class Sampler(Frozen):
    """How to move: one chain, one step, and no target inside.

    A subclass is a frozen dataclass and a pytree. Annotate its settings as fields, marking with
    `jm.static()` those that are not arrays, and write `step`. It then works with every combinator
    and engine. All other methods have defaults.

    To be tuned, a sampler leaves settings `None` and overrides the methods from `missing` down.
    """

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - vars(self).keys():
            name = type(self).__name__
            raise TypeError(f"{name} has no setting {unknown.pop()!r}. It has {list(vars(self))}.")
        return super().replace(**changes)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        """One move that leaves `target` invariant, with `logdensity` and `info` up to date."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, target, state).")

    def init(self, target: Target, state: State) -> State:
        """Fill `state.cache`. Called at the start, and whenever the target may have changed."""
        return state

    def resume(self, memory: Any) -> Any:
        """What to keep of an earlier chain's `state.memory`, which any sampler may have left."""
        return None

    def verdicts(self, memory: Any) -> Iterable[Verdict]:
        """Checks of a finished run, from the `state.memory` of all chains. May be traced."""
        return ()

    def remarks(self, memory: Any) -> Iterable[str]:
        """Lines for the summary, from the same."""
        return ()

    def bind(self, target: Target, position: PyTree) -> Self:
        """Raise if this sampler cannot move such a position; else get ready to. Runs untraced."""
        if self.reads_target and target.logdensity is None:
            raise ValueError(f"{type(self).__name__} needs a logdensity, but got None.")
        return self

    def promote(self, target: Target, position: PyTree) -> PyTree:
        """The position, with those undeclared integer leaves made floats that this moves so."""
        return position

    @property
    def reads_target(self) -> bool:
        """Whether moves are decided by the log-density, and not by the user's own account of it."""
        return True

    @property
    def compares_densities(self) -> bool:
        """Whether moves subtract values of the log-density, and so suffer its NaN and rounding."""
        return self.reads_target

    def coded(self, target: Target, position: PyTree) -> Coded | None:
        """The target over a code for the position, if this makes the same moves faster on one."""
        return None

    def roams(self, target: Target, position: PyTree) -> PyTree:
        """For each leaf, whether this sampler moves all over its support, as a continuum."""
        return jax.tree.map(lambda _: False, position)

    def effort(self, target: Target, position: PyTree) -> int:
        """About how many evaluations of the log-density one step costs."""
        return 1

    def fills_device(self, target: Target) -> bool:
        """Whether one chain's step can use a whole GPU, which only the scan engine gives it."""
        inner = jax.tree.leaves(vars(self), is_leaf=lambda part: isinstance(part, Sampler))
        return any(part.fills_device(target) for part in inner if isinstance(part, Sampler))

    def parts(self) -> dict[str, "Sampler"]:
        """For a combinator, the samplers whose `Info` it reports, by name."""
        return {}

    def describe(self) -> str:
        """A few words for the summary."""
        return type(self).__name__

    def missing(self) -> list[str]:
        """The settings that warm-up has yet to fill."""
        return []

    def adopt(self, tuned: "Sampler") -> Self:
        """This sampler, with the settings that it leaves out taken from its tuned self."""
        if not self.missing():
            return self
        return self.replace(**{k: vars(tuned)[k] for k, v in vars(self).items() if v is None})

    def warmup_steps(self, target: Target, position: PyTree, chains: int) -> int:
        """How long warm-up is if the user does not say."""
        return 500

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        """Give the missing settings their first guesses. Runs untraced."""
        return self

    def notes(self, target: Target, state: State) -> Any:
        """What a chain writes about itself during warm-up, before it has written anything."""
        return None

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        """A step of warm-up, which may also read and update the chain's notes."""
        return self.step(key, target, state), notes

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        """Learn from a window of all chains.

        `notes` has a leading chain axis. `history` is the notes at evenly spaced steps, with axes
        (chain, row). Returns the better sampler, and the notes for the next window.
        """
        return self, notes

    def end_tuning(self) -> Self:
        """The sampler to keep."""
        return self


def blank_info(sampler: Sampler) -> Info:
    """The `Info` of a sampler that has not had a turn."""
    parts = {name: blank_info(part) for name, part in sampler.parts().items()}
    return Info.of(False, 0, 0).replace(parts=parts)


def moves(sampler: Sampler, info: Any = None, name: str = "") -> Iterator[tuple[str, Sampler, Any]]:
    """The samplers inside all combinators, each with its name and its part of `info`."""
    parts = sampler.parts()
    if not parts:
        yield name, sampler, info
    for label, part in parts.items():
        yield from moves(part, info and info.parts[label], f"{name} / {label}" if name else label)


def holds_fresh_parts(sampler: Sampler) -> bool:
    """Whether a sampler has functions or traced settings, whose earlier copies may be stale."""
    return is_traced(sampler) or any(map(callable, jax.tree.leaves(sampler, is_leaf=callable)))


def check_sampler(sampler: Any) -> None:
    if not isinstance(sampler, Sampler):
        is_class = isinstance(sampler, type) and issubclass(sampler, Sampler)
        remedy = f"Call it: jm.{sampler.__name__}()." if is_class else "Try jm.Metropolis()."
        raise TypeError(f"Expected a sampler, but got {sampler!r}. {remedy}")
