"""What `jm.sample` returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.check import DOUBTFUL, INVALID, Check
from jmcmc.core.extras import require
from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import moves
from jmcmc.core.state import Info, State
from jmcmc.diagnostics import Statistics
from jmcmc.engines import Engine
from jmcmc.pytree import Array, Frozen, PyTree, is_traced, namespace, static, take
from jmcmc.results import messages, summary
from jmcmc.results.request import Request
from jmcmc.results.sampler_statistics import SamplerStatistics
from jmcmc.tracing.staging import Staged

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class DrawShape:
    """The structure, shapes and dtypes of one recorded draw."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, draw: PyTree) -> "DrawShape":
        leaves, structure = jax.tree.flatten(draw)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def tree(self) -> PyTree:
        return self.structure.unflatten(self.leaves)

    def unflatten(self, flat: Array) -> PyTree:
        """An array whose last axis runs over all quantities, as a tree like one draw."""
        xp = namespace(flat)
        ends = np.cumsum([math.prod(leaf.shape) for leaf in self.leaves])
        parts = xp.split(xp.asarray(flat), ends[:-1], -1)
        shaped = [
            p.reshape(flat.shape[:-1] + x.shape) for p, x in zip(parts, self.leaves, strict=True)
        ]
        return self.structure.unflatten(map(jnp.asarray, shaped))


class Result(Frozen):
    """A run: its draws, its tuned kernel, and whether to trust it. A pytree.

    Give it to `jm.sample` as `init` to carry on from where it stopped.

    Attributes:
        draws: the positions, or what `keep` made of them, with leading axes (chain, draw).
            `None` with `store=False`, as are the next two.
        info: the `Info` of the step that made each draw.
        logdensity: the log-density at each draw.
        kernel: the tuned kernel.
        state: every chain's last state.
        engine: which engine ran, and why. It compares equal to `"scan"` or `"fused"`.
        thin: how many steps each draw took.
    """

    draws: PyTree
    info: Info | None
    logdensity: jax.Array | None
    kernel: Kernel
    state: State
    engine: Engine
    statistics: Statistics
    sampler_statistics: SamplerStatistics
    checks: tuple[Check, ...]
    draw_shape: DrawShape = static()
    draw_count: int = static()
    keep: Staged | None = None
    # `None` for a run from `jm.load`, which has no sampler to carry on with.
    request: Request | None = static(None)
    thin: Array = np.uint32(1)  # type: ignore[assignment]

    @property
    def mean(self) -> PyTree:
        """Shaped like one draw, as are all the statistics."""
        return self.draw_shape.unflatten(self.statistics.mean)

    @property
    def sd(self) -> PyTree:
        """The standard deviation, over all chains."""
        return self.draw_shape.unflatten(self.statistics.sd)

    @property
    def mcse(self) -> PyTree:
        """The Monte Carlo standard error of `mean`."""
        return self.draw_shape.unflatten(self.statistics.mcse)

    @property
    def ess(self) -> PyTree:
        """The bulk effective sample size, over all chains."""
        return self.draw_shape.unflatten(self.statistics.ess_bulk)

    @property
    def ess_tail(self) -> PyTree:
        """The smaller of the effective sample sizes of the 5% and 95% quantiles."""
        return self.draw_shape.unflatten(self.statistics.ess_tail)

    @property
    def rhat(self) -> PyTree:
        """Rank-normalised split R-hat."""
        return self.draw_shape.unflatten(self.statistics.rhat)

    @property
    def acceptance(self) -> dict[str, Array]:
        """Each chain's mean acceptance probability, by block. A lone sampler's name is `""`."""
        names = [name for name, _ in moves(self.kernel.sampler)]
        return dict(zip(names, self.sampler_statistics.acceptance, strict=True))

    def failed(self, *severities: str) -> Array:
        """Whether any check of these severities failed.

        :meta private:
        """
        flags = [check.failed for check in self.checks if check.severity in severities]
        return namespace(flags).stack(flags).any(0)

    @property
    def ok(self) -> bool | Array:
        """Whether no check found a problem. An array under `jit` and `vmap`."""
        ok = ~self.failed(INVALID, DOUBTFUL)
        return ok if is_traced(ok) or ok.ndim else bool(ok)

    @property
    def problems(self) -> list[Any]:
        """Why the run is not `ok`, in sentences. For a batch of runs, a list for each."""
        return self.sentences(INVALID, DOUBTFUL)

    def sentences(self, *severities: str) -> list[Any]:
        if is_traced(self.checks):
            raise TypeError("Sentences need values. Return the result from jit or vmap first.")
        if np.ndim(self.checks[0].failed):
            return [run.sentences(*severities) for run in self._runs()]
        return [
            messages.sentence(check, self)
            for severity in severities
            for check in self.checks
            if check.severity == severity and check.failed
        ]

    def _runs(self) -> list["Result"]:
        kernel = self.kernel.replace(target=None)
        heavy = ("draws", "info", "logdensity", "kernel", "keep")
        light = jax.device_get(self.replace(**dict.fromkeys(heavy)))
        return [take(light, n).replace(kernel=kernel) for n in range(len(self.checks[0].failed))]

    def summary(self) -> summary.Summary:
        """A table of the statistics, with each block's acceptance, and any problems."""
        if is_traced(self.checks):
            raise TypeError("A summary needs values. Return the result from jit or vmap first.")
        if np.ndim(self.checks[0].failed):
            return summary.summarise_batch(self._runs())
        return summary.summarise(self)

    def to_arviz(
        self,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Sequence[object]] | None = None,
    ) -> "xarray.DataTree":
        """An `xarray.DataTree` with the groups `posterior` and `sample_stats`, as ArviZ reads it.

        Args:
            dims: for any variable, names for the axes of one draw: `{"theta": ["school"]}`.
            coords: for any axis, its labels: `{"school": ["Choate", "Deerfield"]}`.
        """
        self._require_draws("to_arviz", "arviz_base")
        from jmcmc.results import export

        return export.to_arviz(self, dims, coords)

    def plot(self, names: str | list[str] | None = None) -> "Figure":
        """A Matplotlib figure with the traces and the marginal of each quantity.

        Args:
            names: leaves or entries, such as `["tau", "beta[2]"]`. Left out, the ten quantities
                that mixed worst.
        """
        self._require_draws("plot", "matplotlib")
        from jmcmc.results import plot

        return plot.plot(self, names)

    def _require_draws(self, method: str, module: str) -> None:
        if is_traced(self.checks):
            raise TypeError(f"{method} needs values. Return the result from jit or vmap first.")
        if np.ndim(self.checks[0].failed):
            raise ValueError(
                f"{method} takes one run, but this is a batch of {len(self.checks[0].failed)}. "
                "Pick one with jax.tree.map(lambda x: x[0], result)."
            )
        if not self.draw_count:
            raise ValueError(f"{method} needs draws, and this run has made none yet.")
        if self.draws is None:
            raise ValueError(
                f"{method} needs the draws, which store=False does not keep. Record fewer with "
                "thin= or keep= instead, or read summary()."
            )
        require(module, f"Result.{method}", "'jmcmc[arviz]'")

    def _repr_html_(self) -> str | None:
        return None if is_traced(self.checks) else self.summary()._repr_html_()

    def __repr__(self) -> str:
        verdict = "" if is_traced(self.checks) else f", ok={self.ok}"
        return f"Result({self.state.count.shape[-1]} chains of {self.draw_count} draws{verdict})"
