"""What the user asked of a sampler, so that a later run reuses its tuning only where that fits."""

import dataclasses
from collections.abc import Hashable
from typing import Self

import jax

from jmcmc.core.pytree import is_traced
from jmcmc.core.sampler import Sampler
from jmcmc.core.staging import digest
from jmcmc.samplers.combinator import Combinator


@dataclasses.dataclass(frozen=True)
class Request:
    """A sampler as it was given, without its functions.

    Attributes:
        form: its class and, unless it is a combinator, its static settings.
        values: a digest of each numeric setting, or `None` for one that was traced.
        parts: for a combinator, the request of each of its samplers.
    """

    form: Hashable
    values: tuple[Hashable, ...] = ()
    parts: tuple["Request", ...] = ()

    @classmethod
    def of(cls, sampler: Sampler) -> Self:
        kind = type(sampler).__qualname__
        if isinstance(sampler, Combinator):
            form = kind, getattr(sampler, "names", len(sampler.samplers))
            return cls(form, parts=tuple(map(cls.of, sampler.samplers)))
        if not sampler.missing():
            return cls(kind)
        plain = jax.tree.map(lambda x: None if callable(x) else x, sampler, is_leaf=callable)
        leaves, structure = jax.tree.flatten(plain)
        return cls(str(structure), tuple(None if is_traced(x) else digest(x) for x in leaves))

    def matches(self, other: "Request") -> bool:
        pairs = zip(self.values, other.values, strict=True)
        return self.form == other.form and all(None in (a, b) or a == b for a, b in pairs)


def carried_on(
    sampler: Sampler, earlier: Request | None, tuned: Sampler
) -> tuple[Sampler, Request]:
    """`sampler`, with the tuning of each part that `earlier` asked for too; and its request."""
    request = Request.of(sampler)
    if (
        earlier is not None
        and jax.tree.structure(sampler) == jax.tree.structure(tuned)
        and not sampler.missing()
    ):
        return sampler, earlier  # It is the tuned sampler, given back.
    if earlier is None or not request.matches(earlier):
        return sampler, request
    if not (isinstance(sampler, Combinator) and isinstance(tuned, Combinator)):
        return sampler.adopt(tuned), earlier
    samplers, parts = zip(
        *map(carried_on, sampler.samplers, earlier.parts, tuned.samplers), strict=True
    )
    return sampler.replace(samplers=samplers), dataclasses.replace(request, parts=parts)
