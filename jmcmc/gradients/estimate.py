"""What `jm.expectation` returns."""

import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.check import DOUBTFUL, INVALID
from jmcmc.core.errors import SamplingWarning
from jmcmc.gradients import guard, verdict
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.packed import Flat, pack
from jmcmc.pytree import Frozen, PyTree, as_arrays, is_traced, namespace, take
from jmcmc.results.result import Result
from jmcmc.tracing.no_gradients import forbid_gradients, stop_gradients

_SENTENCES = {
    "not finite": "The estimate is NaN or infinite. Check f, and its derivatives, at the draws.",
    **guard.SENTENCES,
    **verdict.SENTENCES,
}


class EstimateWarning(SamplingWarning):
    """An estimate is in doubt. `jm.derivative` holds this back until it has judged its own."""


class RunFindings(NamedTuple):
    """What `Estimate.ok` is decided from, besides the flaws of the estimate itself.

    Attributes:
        run_failed: whether a check of the run failed that no choice of f can excuse.
        coordinates_failed: whether some coordinate mixed badly.
        undecided: whether the terms that were averaged are too few to show their own mixing.
        hidden: whether other terms matter, which were not seen, as under `jax.grad`.
        draws: how many there are in all.
    """

    run_failed: Any
    coordinates_failed: Any
    undecided: Any
    hidden: Any
    draws: Any


class Estimate(Frozen):
    """A Monte Carlo estimate with its error. A pytree, whose structure is the same at each call.

    Give it as `init` to carry its chains on, with no new warm-up.

    Attributes:
        value: the estimate. Its derivatives, of any order, estimate those of the true value.
        stderr: its standard error, shaped like it. For a derivative's, see `jm.derivative`.
    """

    value: PyTree
    stderr: PyTree
    jackknife: Jackknife
    flaws: dict[str, Any]
    run: Result
    evidence: RunFindings
    records: Flat

    @classmethod
    def of(cls, jackknife: Jackknife, result: Result, flaws: dict[str, Any], hidden: Any) -> Self:
        """From a statistic of a run's draws, and the flaws that were found in making it.

        :meta private:
        """
        # What differs from one call to the next, or is large, is left out of the structure.
        kernel = result.kernel.replace(signature=None)
        kernel = kernel.replace(target=kernel.target.replace(logdensity=None, cost=0))
        run = result.replace(draws=None, info=None, logdensity=None, kernel=kernel, draw_count=0)
        records = pack((result.checks, result.sampler_statistics, np.int32(result.draw_count)))
        run = run.replace(checks=None, sampler_statistics=None)
        problems = [c for c in result.checks if c.severity in (INVALID, DOUBTFUL)]
        xp = namespace(problems)
        failed = xp.stack([check.failed for check in problems])
        excusable = np.array([check.topic in verdict.COORDINATE_TOPICS for check in problems])
        draws = np.float32(result.draw_count * len(result.state.count))
        evidence = RunFindings(
            (failed & ~excusable).any(), (failed & excusable).any(), np.False_, hidden, draws
        )
        flaws = dict.fromkeys(_SENTENCES, np.False_) | flaws
        return cls(None, None, jackknife, flaws, run, evidence, records).with_statistic(jackknife)

    def with_statistic(self, jackknife: Jackknife) -> Self:
        """Another statistic of the same draws.

        :meta private:
        """
        earlier = verdict.Mixing(self.flaws["few"], self.flaws["unmixed"], self.evidence.undecided)
        chains = self.run.state.count.shape[-1]
        value, stderr, broken, mixing = _summarise(jackknife, earlier, self.evidence.draws, chains)
        return self.replace(
            value=value,
            stderr=stderr,
            jackknife=jackknife,
            flaws=self.flaws | {"not finite": broken, "few": mixing.few, "unmixed": mixing.unmixed},
            evidence=self.evidence._replace(undecided=mixing.undecided),
        )

    def map(self, function: Callable[[PyTree], PyTree]) -> Self:
        """The estimate of `function(true value)`, with its own error, and less bias than
        `function(estimate.value)` has. `function` must be smooth."""
        return self.with_statistic(self.jackknife.map(lambda x: as_inexact(function(x), "map")))

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Lower and upper ends, which hold the true value in this share of runs."""
        from scipy.special import stdtrit

        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, but got {level}.")
        width = float(stdtrit(self.jackknife.shares.shape[-1] - 1, (1 + level) / 2))
        return (
            jax.tree.map(lambda value, error: value - width * error, self.value, self.stderr),
            jax.tree.map(lambda value, error: value + width * error, self.value, self.stderr),
        )

    @property
    def result(self) -> Result:
        """The run behind it, with last states, tuning and `summary()`, but no draws or density."""
        checks, statistics, count = self.records.unpack()
        count = 0 if is_traced(count) else int(count.max())
        return self.run.replace(checks=checks, sampler_statistics=statistics, draw_count=count)

    @property
    def ok(self) -> Any:
        """Whether no check found a problem. An array under `jit` and `vmap`."""
        parts = self.evidence, self.flaws
        evidence, flaws = parts if is_traced(parts) else jax.device_get(parts)
        doubted = evidence.coordinates_failed & (evidence.undecided | evidence.hidden)
        ok = ~functools.reduce(operator.or_, flaws.values(), evidence.run_failed | doubted)
        return ok if is_traced(ok) or ok.ndim else bool(ok)

    @property
    def problems(self) -> list[Any]:
        """Why it is not `ok`, in sentences. For a batch of estimates, a list for each."""

        def extended(problems: list[Any], flaws: dict[str, Any]) -> list[Any]:
            if np.ndim(flaws["not finite"]):
                return [extended(each, take(flaws, n)) for n, each in enumerate(problems)]
            return problems + [_SENTENCES[name] for name, found in flaws.items() if found]

        result, counted = self.result, self.evidence.undecided | self.evidence.hidden
        checks = tuple(
            check.replace(failed=check.failed & counted)
            if check.topic in verdict.COORDINATE_TOPICS
            else check
            for check in result.checks
        )
        return extended(result.replace(checks=checks).problems, self.flaws)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Estimate({self.value})"
        value, stderr = jax.device_get((self.value, self.stderr))
        return f"Estimate(value={value}, stderr={stderr}, ok={self.ok})"


def reported(estimate: Estimate) -> Estimate:
    """`estimate`, after warning of any known doubt, at the line that made the public call."""
    if not is_traced(ok := estimate.ok) and not np.all(ok):
        warnings.warn(" ".join(stop_gradients(estimate).problems), EstimateWarning, stacklevel=4)
    return estimate


def as_inexact(tree: PyTree, what: str) -> PyTree:
    """What a user's function returned, as arrays that can be averaged."""
    arrays = as_arrays(tree, f"What {what} returns")
    if not sum(leaf.size for leaf in jax.tree.leaves(arrays)):
        raise ValueError(f"{what} must return at least one number, but returned {tree!r}.")
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(x.dtype, np.float32)), arrays)


@functools.partial(jax.jit, static_argnames="chains")
def _summarise(
    jackknife: Jackknife, earlier: verdict.Mixing, draws: jax.Array, chains: int
) -> tuple[PyTree, PyTree, jax.Array, verdict.Mixing]:
    value, fixed = jackknife.value(), jax.lax.stop_gradient(jackknife)
    # The derivative of an error bar is not the error bar of the derivative.
    stderr = forbid_gradients(fixed.stderr(), jackknife)
    broken = ~jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(value)]).all()
    mixing = jax.tree.map(operator.or_, earlier, verdict.mixing(fixed, chains, draws))
    return value, stderr, broken, mixing
