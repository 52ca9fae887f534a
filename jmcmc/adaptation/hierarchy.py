"""Read from a target's trace which coordinates form groups, and which set their scales."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jmcmc.tracing import location_scale
from jmcmc.tracing.location_scale import Leaf, Term, Terms
from jmcmc.tracing.ranges import merged, overlap, size
from jmcmc.tracing.staging import Program

# A group whose entries are tied together takes a dense basis, and so must be no larger than this.
_LARGEST_ROTATED = 512
# A few non-centred effects make too mild a funnel to be worth compiling a map for.
_FEWEST_NON_CENTRED = 16
# The dense block's operations in each step may be this many, or as many as the density's.
_FREE_OPERATIONS, _LARGEST_DENSE = 4096, 48
# Each adds to the program, and so to the time that compiling takes.
_MOST_GROUPS = 12


class Group(NamedTuple):
    """Coordinates whose prior has a scale that depends on others.

    Attributes:
        prior: the term that is their prior.
        effect: if they are non-centred, the term that scales them.
    """

    coordinates: range
    prior: Term
    effect: Term | None = None

    @property
    def is_rotated(self) -> bool:
        """Whether its prior ties its entries together, as a random walk's does."""
        return self.prior.residual.own != self.coordinates

    @property
    def scales(self) -> tuple[range, ...]:
        return _scales(self.prior) + (_scales(self.effect) if self.effect else ())

    @property
    def locations(self) -> tuple[range, ...]:
        return tuple(each for each in self.prior.residual.sources if each != self.coordinates)


class Layout(NamedTuple):
    """The shape of a reparameterisation, which is all that a tuned one needs of a later target.

    Attributes:
        groups: each group's coordinates, after those of any group that its location depends on.
        rotated: for each, the size of its residual if it takes a dense basis, and otherwise 0.
        diagonal: the groups that are taken to be independent given all else.
        dense: the other groups, and coordinates of no group that move with them.
        tails: coordinates with a heavy-tailed prior.
    """

    groups: tuple[range, ...]
    rotated: tuple[int, ...]
    diagonal: tuple[range, ...]
    dense: tuple[range, ...]
    tails: tuple[range, ...]


class Hierarchy(NamedTuple):
    """A target's groups. `noise` is the likelihood, if that has one scale."""

    groups: tuple[Group, ...]
    noise: Term | None
    layout: Layout
    terms: Terms


@functools.lru_cache(maxsize=256)
def hierarchy_of(program: Program, leaves: tuple[Leaf, ...]) -> Hierarchy:
    """Of a program with these arguments. Those that have no coordinates are held fixed."""
    found = location_scale.find(program.closed.jaxpr, leaves)
    groups = _groups(found.found)
    scales = [each for group in groups for each in group.scales]
    locations = [each for group in groups for each in group.locations]
    others = (each for term in found.found if _is_scalar(term) for each in _scales(term))
    scales += [each for each in others if not overlap([each], locations)]
    diagonal, dense = _blocks(groups, scales, leaves, program.cost)
    noise = _noise(found.found, groups, diagonal + dense)
    real = [leaf.coordinates for leaf in leaves if leaf.is_real]
    heavy = [term.residual.own for term in found.found if term.logged]
    tails = merged(own for own in heavy if own and overlap([own], real))
    layout = Layout(
        tuple(group.coordinates for group in groups),
        tuple(group.is_rotated * math.prod(group.prior.residual.shape) for group in groups),
        diagonal,
        dense,
        tails,
    )
    return Hierarchy(groups, noise, layout, found)


def _scales(term: Term) -> tuple[range, ...]:
    return tuple(each for scale in term.scales for each in scale.sources)


def _is_scalar(term: Term) -> bool:
    return all(math.prod(scale.shape) == 1 for scale in term.scales)


def _fits(term: Term) -> bool:
    """Whether it has one factor in all, or one for each entry of a residual that is entrywise."""
    shape = term.residual.shape
    try:
        fits = np.broadcast_shapes(shape, *(scale.shape for scale in term.scales)) == shape
    except ValueError:
        fits = False
    return _is_scalar(term) or (fits and term.residual.own is not None)


def _centred(term: Term) -> Group | None:
    residual = term.residual
    own, count = term.entries, math.prod(residual.shape)
    if residual.own:
        return Group(own, term)
    # Anything else is a prior if it is about as large as its group, and holds no data.
    is_prior = len(own) // 2 <= count and not residual.observed and len(own) > 1
    is_small = len(own) <= _LARGEST_ROTATED and count <= 8 * len(own)
    return Group(own, term) if is_prior and is_small else None


def _groups(found: tuple[Term, ...]) -> tuple[Group, ...]:
    scaled = [term for term in found if term.factors and _fits(term)]
    centred = [group for term in scaled if term.squared and (group := _centred(term))]
    standard = {t.residual.own: t for t in found if t.squared and not t.factors and t.residual.own}
    non_centred = [
        Group(own, standard[own], term)
        for term in scaled
        if not term.squared and len(term.residual.sources) == 1
        if (own := term.residual.sources[0]) in standard
    ]
    if not centred and size({group.coordinates for group in non_centred}) < _FEWEST_NON_CENTRED:
        return ()

    def rank(group: Group) -> tuple[int, bool, bool]:
        return -len(group.coordinates), group.prior.residual.observed, not group.is_rotated

    chosen: list[Group] = []
    for group in sorted(centred + non_centred, key=rank):
        taken = [each for other in chosen for each in (other.coordinates, *other.scales)]
        members = [other.coordinates for other in chosen]
        if not overlap([group.coordinates], taken) and not overlap(group.scales, members):
            chosen.append(group)
    return _in_order(chosen[:_MOST_GROUPS])


def _in_order(groups: list[Group]) -> tuple[Group, ...]:
    """Each after those that its location depends on. Any in a cycle are left out."""
    ordered: list[Group] = []
    for _ in range(len(groups)):
        waiting = [group.coordinates for group in groups]
        ordered += [group for group in groups if not overlap(group.locations, waiting)]
        groups = [group for group in groups if overlap(group.locations, waiting)]
    return tuple(ordered)


def _blocks(
    groups: tuple[Group, ...], scales: list[range], leaves: tuple[Leaf, ...], cost: int
) -> tuple[tuple[range, ...], tuple[range, ...]]:
    """The diagonal and the dense block. The dense takes all that it can afford, smallest first."""
    if not groups:
        return (), ()
    members = sorted((group.coordinates for group in groups), key=len)
    ends = {end for each in (*members, *scales) for end in (each.start, each.stop)}
    ends |= {end for leaf in leaves for end in (leaf.coordinates.start, leaf.coordinates.stop)}
    pieces = itertools.starmap(range, itertools.pairwise(sorted(ends)))
    plain = sorted((each for each in pieces if not overlap([each], members + scales)), key=len)
    dense: list[range] = []
    for each in plain + members[:-1]:
        width, height = size([*dense, each]), size(set(members) - {*dense, each})
        if width <= _LARGEST_DENSE and width**2 * (width + height) <= max(cost, _FREE_OPERATIONS):
            dense.append(each)
    return tuple(each for each in members if each not in dense), tuple(dense)


def _noise(
    found: tuple[Term, ...], groups: tuple[Group, ...], moved: Iterable[range]
) -> Term | None:
    """The one scaled term that every group enters, beside its own prior."""
    priors = [group.prior for group in groups]
    noises = [
        term
        for term in found
        if term.squared and term.factors and _is_scalar(term) and term not in priors
        if all(group.coordinates in term.residual.sources for group in groups)
        if not overlap(moved, _scales(term))
    ]
    return noises[0] if groups and len(noises) == 1 else None
