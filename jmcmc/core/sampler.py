"""The base class of all samplers, and what a sampler says about itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Self

import jax

from jmcmc.core.check import Check
from jmcmc.core.state import Info, State
from jmcmc.core.target import Target
from jmcmc.pytree import Frozen, PyTree

if TYPE_CHECKING:
    from jmcmc.core.adapter import Adapter


class Traits(NamedTuple):
    """What kind of move a sampler makes. A run knows a sampler by these, and never by its class.

    Attributes:
        label: a few words for the summary.
        parts: the samplers within it whose `Info` it reports, by name.
        reads_density: whether the log-density decides its moves, and not the user's own formulas.
        compares_densities: whether it subtracts log-densities, and so suffers their rounding.
        uses_gradient: whether it follows the gradient of the log-density.
        unconstrained: whether it moves each continuous leaf all over its support. An integer start
            with no declared support is then taken for a real number.
        proposal: the user's function that makes its new values, as `(whole position, key, value)
            -> (new value, ...)`.
        independent: whether the new value ignores the present one.
        whole_block: whether it draws all of its block at once, given the rest.
        moves_pairs: whether it changes at most two discrete entries at once, to keep their sum.
        tempered: whether it crosses between modes by tempering.
        statistics: which of ArviZ's `diverging`, `n_steps` and `reached_max_treedepth` it has.
        coordinates: from a target, the same in the coordinates that `state.cache` is in.
    """

    label: str
    parts: Mapping[str, "Sampler"] = MappingProxyType({})
    reads_density: bool = True
    compares_densities: bool = True
    uses_gradient: bool = False
    unconstrained: bool = False
    proposal: Callable[..., PyTree] | None = None
    independent: bool = False
    whole_block: bool = False
    moves_pairs: bool = False
    tempered: bool = False
    statistics: frozenset[str] = frozenset()
    coordinates: Callable[[Target], Target] = lambda target: target


class Cost(NamedTuple):
    """What a sampler takes on one target. A run is planned from this, and never by timing.

    Attributes:
        evaluations: about how many of the log-density make one step.
        warmup: how many steps of warm-up it needs, if the user does not say.
        fills_device: whether one chain's step can use a whole GPU, as the scan engine lets it.
    """

    evaluations: int = 1
    warmup: int = 500
    fills_device: bool = False


class Sampler(Frozen):
    """How to move: one chain, one step, and no target inside. Nothing changes it.

    A subclass is a frozen dataclass and a pytree. Annotate its settings as fields, marking with
    `jm.static()` those that are not arrays, and write `step`. It then works with every combinator
    and engine. All other methods have defaults.
    """

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        """One move that leaves `target` invariant, with `logdensity` and `info` up to date."""
        raise NotImplementedError(f"{type(self).__name__} must define step(key, target, state).")

    def init(self, target: Target, state: State) -> State:
        """Fill `state.cache`. Called at the start, and whenever the target may have changed."""
        return state

    def bind(self, target: Target, position: PyTree) -> Self:
        """A copy that is ready for such a position, or an error if none can be. Runs untraced."""
        if target.logdensity is None and self.traits().reads_density:
            raise ValueError(f"{type(self).__name__} needs a logdensity, but got None.")
        return self

    def adapter(self) -> "Adapter | tuple[Adapter, ...] | None":
        """What learns its settings in warm-up. One whose setting was given is left out."""
        return None

    def traits(self) -> Traits:
        """What kind of move it makes."""
        return Traits(type(self).__name__)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        """What a step and warm-up take. Runs untraced."""
        return Cost()

    def report(self, memory: PyTree) -> Iterable[Check]:
        """Its own checks of a finished run, given the `state.memory` of all chains."""
        return ()

    def replace(self, **changes: object) -> Self:
        """A copy with some settings changed."""
        if unknown := changes.keys() - vars(self).keys():
            name = type(self).__name__
            raise TypeError(f"{name} has no setting {unknown.pop()!r}. It has {list(vars(self))}.")
        return super().replace(**changes)


def blank_info(sampler: Sampler) -> Info:
    """The `Info` of a sampler that has not had a turn."""
    parts = {name: blank_info(part) for name, part in sampler.traits().parts.items()}
    return Info.of(False, 0, 0).replace(parts=parts)


def moves(sampler: Sampler, name: str = "") -> Iterator[tuple[str, Sampler]]:
    """The samplers whose statistics a run keeps apart, each with its name."""
    parts = sampler.traits().parts
    if not parts:
        yield name, sampler
    for label, part in parts.items():
        yield from moves(part, f"{name} / {label}" if name else label)


def move_infos(sampler: Sampler, info: Info) -> Iterator[Info]:
    """The part of `info` for each of `moves(sampler)`."""
    parts = sampler.traits().parts
    if not parts:
        yield info
    for label, part in parts.items():
        yield from move_infos(part, info.parts[label])


def samplers_in(sampler: Sampler) -> Iterator[Sampler]:
    """`sampler`, and every sampler that it holds, at any depth."""
    yield sampler
    for part in jax.tree.leaves(vars(sampler), is_leaf=lambda part: isinstance(part, Sampler)):
        if isinstance(part, Sampler):
            yield from samplers_in(part)


def is_built_in(sampler: Sampler) -> bool:
    """Whether it holds no class of the user's, whose code may read or do anything."""
    return all(type(part).__module__.startswith("jmcmc.") for part in samplers_in(sampler))


def check_sampler(sampler: object) -> None:
    if not isinstance(sampler, Sampler):
        remedy = "Try jm.Metropolis()."
        if isinstance(sampler, type) and issubclass(sampler, Sampler):
            remedy = f"Call it: jm.{sampler.__name__}()."
        raise TypeError(f"Expected a sampler, but got {sampler!r}. {remedy}")
