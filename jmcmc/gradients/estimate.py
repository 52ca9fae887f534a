"""What `jm.expectation` returns."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.pytree import Frozen, PyTree, as_arrays, is_traced, take
from jmcmc.core.seal import seal
from jmcmc.gradients import guard
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.packed import Packed, pack
from jmcmc.run.result import Result

_SENTENCES = {
    "not finite": "The estimate is NaN or infinite. Check f, and its derivatives, at the draws.",
    **guard.SENTENCES,
}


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
    verdict: Any
    records: Packed

    @classmethod
    def of(cls, jackknife: Jackknife, result: Result, flaws: dict[str, Any]) -> Self:
        """From a statistic of a run's draws. `flaws` is what `guard.guard` found.

        :meta private:
        """
        # What differs from one call to the next, or is large, is left out of the structure.
        kernel = result.kernel.replace(signature=None)
        kernel = kernel.replace(target=type(kernel.target)(None, kernel.target.support))
        run = result.replace(draws=None, info=None, logdensity=None, kernel=kernel, draw_count=0)
        records = pack((result.checks, result.tally, np.int32(result.draw_count)))
        run = run.replace(checks=None, tally=None)
        blank = cls(None, None, jackknife, flaws, run, np.bool_(True) & result.ok, records)
        return blank.with_statistic(jackknife)

    def with_statistic(self, jackknife: Jackknife) -> Self:
        """Another statistic of the same draws.

        :meta private:
        """
        value, stderr, broken = _summarise(jackknife)
        flaws = {**self.flaws, "not finite": broken}
        return self.replace(value=value, stderr=stderr, jackknife=jackknife, flaws=flaws)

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
        checks, tally, count = self.records.unpack()
        count = 0 if is_traced(count) else int(count.max())
        return self.run.replace(checks=checks, tally=tally, draw_count=count)

    @property
    def ok(self) -> Any:
        """Whether no check found a problem. An array under `jit` and `vmap`."""
        ok = self.verdict & ~functools.reduce(operator.or_, self.flaws.values())
        return ok if is_traced(ok) or ok.ndim else bool(ok)

    @property
    def problems(self) -> list[Any]:
        """Why it is not `ok`, in sentences. For a batch of estimates, a list for each."""

        def extended(problems: list[Any], flaws: dict[str, Any]) -> list[Any]:
            if np.ndim(flaws["not finite"]):
                return [extended(each, take(flaws, n)) for n, each in enumerate(problems)]
            return problems + [_SENTENCES[name] for name, found in flaws.items() if found]

        return extended(self.result.problems, self.flaws)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Estimate({self.value})"
        value, stderr = jax.device_get((self.value, self.stderr))
        return f"Estimate(value={value}, stderr={stderr}, ok={self.ok})"


def as_inexact(tree: PyTree, what: str) -> PyTree:
    """What a user's function returned, as arrays that can be averaged."""
    arrays = as_arrays(tree, f"What {what} returns")
    if not sum(leaf.size for leaf in jax.tree.leaves(arrays)):
        raise ValueError(f"{what} must return at least one number, but returned {tree!r}.")
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(x.dtype, np.float32)), arrays)


@jax.jit
def _summarise(jackknife: Jackknife) -> tuple[PyTree, PyTree, jax.Array]:
    value = jackknife.value()
    # The derivative of an error bar is not the error bar of the derivative.
    stderr = seal(jax.lax.stop_gradient(jackknife).stderr(), jackknife)
    return value, stderr, ~jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(value)]).all()
