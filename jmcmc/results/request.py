"""What the user asked of a sampler, so that a later run reuses what was learned only if it fits.

Warm-up fills only the settings that a sampler leaves `None`. So the request tells which of a tuned
sampler's settings were given, and which were learned.
"""

import dataclasses
from collections.abc import Hashable
from typing import Self

import jax

from jmcmc.core.adapter import missing, with_settings
from jmcmc.core.sampler import Sampler
from jmcmc.core.wrapper import Wrapper
from jmcmc.pytree import is_traced
from jmcmc.tracing.structure import digest


@dataclasses.dataclass(frozen=True)
class Request:
    """A sampler as it was given, without its functions. It is static, and so is known under `jit`.

    Attributes:
        kind: its class, and the names of any blocks.
        form: its static settings, and which of the rest were given.
        values: if it left any out, a digest of each given number, or `None` for a traced one.
        children: the requests of the samplers that it wraps.
    """

    kind: Hashable
    form: str
    values: tuple[Hashable, ...]
    children: tuple["Request", ...]

    @classmethod
    def of(cls, sampler: Sampler) -> Self:
        children = sampler.samplers if isinstance(sampler, Wrapper) else ()
        own = sampler.replace(samplers=()) if children else sampler
        plain = jax.tree.map(lambda x: "function" if callable(x) else x, own, is_leaf=callable)
        leaves, structure = jax.tree.flatten(plain)
        numbers = [x for x in leaves if not isinstance(x, str)] if missing(sampler) else []
        return cls(
            (type(sampler).__qualname__, getattr(sampler, "names", None)),
            str(structure),
            tuple(None if is_traced(x) else digest(x) for x in numbers),
            tuple(map(cls.of, children)),
        )

    def matches(self, other: "Request") -> bool:
        """Whether the two ask for the same, as far as can be known."""
        sizes = [(each.form, len(each.values), len(each.children)) for each in (self, other)]
        values = zip(self.values, other.values, strict=False)
        return (
            sizes[0] == sizes[1]
            and all(None in (a, b) or a == b for a, b in values)
            and all(map(Request.matches, self.children, other.children))
        )


def carried_on(sampler: Sampler, earlier: Request, tuned: Sampler) -> tuple[Sampler, Request]:
    """`sampler`, with what was learned for each part that is as before; and its request."""
    request = Request.of(sampler)
    if request.kind != earlier.kind:
        return sampler, request
    if not missing(sampler) and not request.matches(earlier) and request.matches(Request.of(tuned)):
        return sampler, earlier  # It is the tuned sampler, given back.
    learned = {}
    if request.matches(earlier):
        learned = {name: vars(tuned)[name] for name, x in vars(sampler).items() if x is None}
        request = earlier
    if isinstance(sampler, Wrapper) and len(request.children) == len(earlier.children):
        each = map(carried_on, sampler.samplers, earlier.children, vars(tuned)["samplers"])
        samplers, children = zip(*each, strict=True)
        sampler = sampler.replace(samplers=samplers)
        request = dataclasses.replace(request, children=children)
    return with_settings(sampler, learned), request
