"""The base class of what learns a sampler's settings in warm-up."""

from typing import NamedTuple, Self, TypeVar

import jax

from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.core.target import Target
from jmcmc.pytree import Frozen, PyTree

# Values for a sampler's fields, by name. Under "samplers" are those for each of its children.
Settings = dict[str, PyTree]
S = TypeVar("S", bound=Sampler)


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


class Recorded(NamedTuple):
    """All chains at the end of a window. `example` is the position of one."""

    example: PyTree
    cache: PyTree
    adaptation: PyTree
    history: PyTree


class Adapter(Frozen):
    """What warm-up has learned for a sampler, and how it learns more. This base learns nothing.

    A subclass is a frozen dataclass and a pytree, whose fields all chains share. What one chain
    learns within a window is its *adaptation state*. Each method's `sampler` is the user's, with
    `settings()` filled in.
    """

    def settings(self) -> Settings:
        """Values for fields that the sampler leaves `None`. Before `start`, they are `None` too."""
        return {}

    def missing(self, sampler: Sampler) -> list[str]:
        """What the user must give to do without warm-up, for an error message."""
        return [f"{type(sampler).__name__}'s {name}" for name in self.settings()]

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> "Adapter":
        """This adapter with its first guesses. Runs untraced."""
        return self

    def init(self, sampler: Sampler, target: Target, state: State) -> PyTree:
        """One chain's initial adaptation state."""
        return None

    def override(self, adaptation: PyTree) -> Settings:
        """The settings that one chain's next step takes in place of the shared ones."""
        return {}

    def update(self, target: Target, state: State, adaptation: PyTree) -> PyTree:
        """One chain's adaptation state, after the step that led to `state`."""
        return adaptation

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: PyTree,
        window: Window,
    ) -> tuple[State, PyTree]:
        """One chain's step of warm-up: `override`, the sampler's step, and `update`."""
        state = with_settings(sampler, self.override(adaptation)).step(key, target, state)
        return state, self.update(target, state, adaptation)

    def end_window(
        self, sampler: Sampler, adaptation: PyTree, history: PyTree, window: Window
    ) -> tuple[Self, PyTree]:
        """This adapter after a window of all chains, and their adaptation states for the next.

        `adaptation` has a leading chain axis. `history` is the adaptation states at evenly spaced
        steps, with axes (chain, row).
        """
        return self, adaptation


class Reparameterising(Adapter):
    """One that may change its sampler's coordinates, just before `end_window`."""

    def reparameterise(
        self, sampler: Sampler, target: Target, chains: Recorded, window: Window
    ) -> tuple[Self, Recorded]:
        """This adapter with its new coordinates, and the chains in those."""
        raise NotImplementedError


def reparameterised(
    adapter: Adapter, sampler: Sampler, target: Target, chains: Recorded, window: Window
) -> tuple[Adapter, Recorded]:
    if isinstance(adapter, Reparameterising):
        return adapter.reparameterise(sampler, target, chains, window)
    return adapter, chains


class Combined(Adapter):
    """Several adapters for one sampler. Each ends a window after those before it have."""

    adapters: tuple[Adapter, ...]

    def settings(self) -> Settings:
        return {name: x for adapter in self.adapters for name, x in adapter.settings().items()}

    def missing(self, sampler: Sampler) -> list[str]:
        return [name for adapter in self.adapters for name in adapter.missing(sampler)]

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Self:
        return type(self)(tuple(each.start(sampler, target, position) for each in self.adapters))

    def init(self, sampler: Sampler, target: Target, state: State) -> PyTree:
        return tuple(adapter.init(sampler, target, state) for adapter in self.adapters)

    def override(self, adaptation: PyTree) -> Settings:
        pairs = zip(self.adapters, adaptation, strict=True)
        return {name: x for adapter, own in pairs for name, x in adapter.override(own).items()}

    def update(self, target: Target, state: State, adaptation: PyTree) -> PyTree:
        pairs = zip(self.adapters, adaptation, strict=True)
        return tuple(adapter.update(target, state, own) for adapter, own in pairs)

    def end_window(
        self, sampler: Sampler, adaptation: PyTree, history: PyTree, window: Window
    ) -> tuple[Self, PyTree]:
        ended = []
        for adapter, own, past in zip(self.adapters, adaptation, history, strict=True):
            ended.append(adapter.end_window(sampler, own, past, window))
            sampler = with_settings(sampler, ended[-1][0].settings())
        adapters, adaptation = zip(*ended, strict=True)
        return type(self)(adapters), adaptation


def adapter_for(sampler: Sampler) -> Adapter:
    """One adapter for all the settings that `sampler` leaves out."""
    offered = sampler.adapter() or ()
    adapters = offered if isinstance(offered, tuple | list) else (offered,)
    needed = tuple(adapter for adapter in adapters if _is_needed(adapter, sampler))
    if len(needed) < 2:
        return needed[0] if needed else Adapter()
    if own := [each for each in needed if type(each).step is not Adapter.step]:
        raise TypeError(
            f"{type(own[0]).__name__} has a step of its own, so it must be the sampler's only "
            "adapter. To combine it with others, write override and update in place of step."
        )
    return Combined(needed)


def missing(sampler: Sampler) -> list[str]:
    """The settings that warm-up has yet to fill."""
    return adapter_for(sampler).missing(sampler)


def with_settings(sampler: S, settings: Settings) -> S:
    """A copy of `sampler` with learned settings, which need none of the checks of given ones."""
    if "samplers" in settings:
        children = map(with_settings, vars(sampler)["samplers"], settings["samplers"])
        settings = settings | {"samplers": tuple(children)}
    return Frozen.replace(sampler, **settings) if settings else sampler


def _is_needed(adapter: Adapter, sampler: Sampler) -> bool:
    if not isinstance(adapter, Adapter):
        raise TypeError(
            f"{type(sampler).__name__}.adapter() must return an adapter, such as "
            f'jm.adaptation.StepSize("scale", 0.55), a tuple of those, or None, not {adapter!r}.'
        )
    names = [name for name, value in adapter.settings().items() if value is None]
    if unknown := [name for name in names if name not in vars(sampler)]:
        raise TypeError(
            f"{type(adapter).__name__} learns {unknown[0]!r}, but {type(sampler).__name__} has no "
            f"such setting. It has {list(vars(sampler))}."
        )
    return all(getattr(sampler, name) is None for name in names)
