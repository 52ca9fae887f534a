"""Update all the sites of one colour at once (Geman and Geman 1984; Gonzalez et al. 2011)."""

from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core import random, settings
from jmcmc.core.sampler import Cost, Traits
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, static
from jmcmc.spins.forms import Flattened, Form
from jmcmc.spins.lattices import Lattice
from jmcmc.spins.model import SpinModel
from jmcmc.spins.packed import Packing
from jmcmc.spins.sampler import SpinSampler
from jmcmc.spins.slotted import Slotted

_RULES = ("gibbs", "metropolis")
# Smaller lattices, or emptier words, gain less from packing than it takes to compile.
_FEWEST_PACKED_SITES, _FEWEST_BITS = 2048, 4
# The default sampler sweeps until a step has made about this many updates.
_STEP_UPDATES, _PACKED_SPEEDUP, _MOST_SWEEPS = 2**16, 4, 64
# One block of a GPU takes longer to sweep more words than XLA takes to launch its kernels.
_MOST_FUSED_WORDS = 2**14


class Chromatic(SpinSampler):
    """Sweep over a `jm.spins` model, updating sites that share no edge in parallel.

    Args:
        rule: `"gibbs"` draws each spin from its conditional. `"metropolis"` offers it another
            value, in seven sweeps out of eight, which keeps it ergodic at every temperature.
        sweeps: how many make one step.
        packed: whether to hold an Ising lattice as bits. Left out, it is wherever that pays.
    """

    rule: str = static("gibbs")
    sweeps: int = static(1)
    packed: bool | None = static(None)
    packing: Packing | None = static(None, repr=False)

    def __init__(self, rule: str = "gibbs", *, sweeps: int = 1, packed: bool | None = None) -> None:
        if not isinstance(rule, str) or rule not in _RULES:
            raise ValueError(f"rule must be one of {_RULES}, but got {rule!r}.")
        if not isinstance(packed, bool | None):
            raise TypeError(f"packed must be True, False or None, but got {packed!r}.")
        sweeps = settings.whole(sweeps, "sweeps")
        vars(self).update(rule=rule, sweeps=sweeps, packed=packed, packing=None)

    @classmethod
    def suited_to(cls, model: SpinModel) -> Self:
        """The default sampler. One sweep of a small model is too little to be worth a draw."""
        updates = _STEP_UPDATES * (_PACKED_SPEEDUP if _worthwhile_packing(model) else 1)
        size = max(model.graph.sites, model.graph.edge_count // 2) * (len(model.values) // 2)
        return cls(sweeps=int(np.clip(updates // size, 1, _MOST_SWEEPS)))

    def bind(self, target: Target, position: PyTree) -> Self:
        super().bind(target, position)
        model = target.logdensity
        if self.packed is None:
            return self.replace(packing=_worthwhile_packing(model))
        packing = model.packing() if self.packed else None
        if self.packed and packing is None:
            raise ValueError(
                "packed=True needs an Ising model on a lattice with even sides and the derived "
                "colouring, a uniform field, and couplings that are one number or, if known before "
                "tracing, each -J, 0 or J. Leave packed out."
            )
        return self.replace(packing=packing)

    def form(self, model: SpinModel, dtype: DTypeLike) -> Form:
        if self.packing is not None:
            return self.packing.apply(model, dtype)
        return (Flattened if isinstance(model.graph, Lattice) else Slotted).of(model, dtype)

    def move(
        self, key: jax.Array, model: Any, spins: PyTree, reversibly: bool
    ) -> tuple[PyTree, Any]:
        if not isinstance(model, Form):
            form = self.form(model, spins.dtype)
            code, acceptance = self.move(key, form, form.encode(spins), reversibly)
            return form.decode(code), acceptance

        def sweep(number: Any, last: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            before = last[1]
            if reversibly:  # There and back again.
                before = model.sweep(random.fold(key, number, 1), before, self.rule, True)
            after = model.sweep(random.fold(key, number), before, self.rule, False)
            return (None if self.rule == "gibbs" else before), after

        start = None if self.rule == "gibbs" else spins, spins
        before, after = (
            sweep(0, start) if self.sweeps == 1 else jax.lax.fori_loop(0, self.sweeps, sweep, start)
        )
        return after, 1.0 if before is None else model.share_changed(before, after)

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        bits, model = self.packing.layout.bits if self.packing else 1, target.logdensity
        return Cost(4 * self.sweeps, fills_device=model.graph.sites > _MOST_FUSED_WORDS * bits)

    def traits(self) -> Traits:
        words = [f"Chromatic {self.rule.capitalize()}"]
        words += ["bit-packed"] * (self.packing is not None)
        words += [f"{self.sweeps} sweeps a step"] * (self.sweeps > 1)
        return super().traits()._replace(label=", ".join(words))


def _worthwhile_packing(model: SpinModel) -> Packing | None:
    packing = model.packing() if model.graph.sites >= _FEWEST_PACKED_SITES else None
    return packing if packing and packing.layout.bits >= _FEWEST_BITS else None
