"""`MarkovChain`: it checks arguments, translates labels, and hands the arithmetic on."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random, settings
from jmcmc.markov import (
    arguments,
    checks,
    constructions,
    counting,
    dense,
    fitting,
    labelled,
    powers,
    simulation,
)
from jmcmc.markov.arrays import Array, is_sparse, largest, normalize
from jmcmc.markov.labelled import Labels
from jmcmc.markov.matrix import Matrix
from jmcmc.markov.states import States
from jmcmc.pytree import is_traced, namespace, static
from jmcmc.tracing.no_gradients import refuse_discrete


class MarkovChain(Matrix):
    """A chain that moves from state i to state j with probability `matrix[i, j]`.

    `matrix` is nested lists, a NumPy, JAX or SciPy sparse array, or a DataFrame. `labels` name the
    states, which are otherwise a DataFrame's index, or 0, 1, 2 ... States are always given and
    returned by label. Arrays over states are in the matrix's order, and a Series or a dict is read
    by label. Where a quantity does not exist a method raises `ValueError`, or under `jit`, `vmap`
    or `grad` gives NaN.
    """

    _states: States = static()

    def __init__(self, matrix: Any, labels: Labels = None) -> None:
        matrix, labels = labelled.relabelled(*labelled.square(matrix, "matrix"), labels, "matrix")
        super().__init__(matrix)
        vars(self).update(_states=States.of(self.size, labels))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._states.size} states: {self._states.preview()})"

    @staticmethod
    def metropolis_hastings(
        weights: ArrayLike, proposal: Any, labels: Labels = None
    ) -> "MarkovChain":
        """The chain that proposes by the matrix or chain `proposal`, and so samples `weights`.

        `weights` need not sum to 1. A move that cannot be proposed in reverse is rejected, and any
        move out of a state of zero weight is accepted.
        """
        if isinstance(proposal, MarkovChain):
            proposal, own = proposal._stored, proposal._states.given
        else:
            proposal, own = labelled.square(proposal, "proposal")  # type: ignore[assignment]
        proposal, labels = labelled.relabelled(proposal, own, labels, "proposal")
        proposal = checks.as_transition_matrix(proposal, "proposal")
        states = labelled.states_of(weights, proposal.shape[0], labels)
        weights = checks.as_weights(labelled.by_state(weights, states, "weights"), "weights")
        weights = checks.per_state(weights, states.size, "weights")
        if is_sparse(proposal):
            checks.require_concrete(weights, "With a sparse proposal, weights")
        return MarkovChain(constructions.metropolis_hastings(weights, proposal), states.given)

    @staticmethod
    def gibbs(table: ArrayLike, order: str = "systematic", labels: Labels = None) -> "MarkovChain":
        """The Gibbs sampler of a joint `table` of weights, with states in `table.ravel()`'s order.

        As in `jm.Gibbs`, a step redraws every axis: in turn, or with `order="random"` in a shuffled
        order. With `order="single"` it redraws one axis, chosen uniformly.
        """
        matrix = constructions.gibbs(checks.as_weights(labelled.values(table), "table"), order)
        return MarkovChain(*labelled.relabelled(matrix, labelled.of_cells(table), labels, "table"))

    @staticmethod
    def fit(
        sequences: Any, labels: Labels = None, *, reversible: bool = False, prior: ArrayLike = 0.0
    ) -> "FittedChain":
        """The likeliest chain, given one sequence of states or several of any lengths.

        `prior` is a count added to every move, or a matrix of them. `labels` fix the states and
        their order, which is otherwise sorted. A masked entry, NaN, `None` or pandas' `NA` is a
        gap, which breaks its sequence.
        """
        seen, states = counting.count_moves(sequences, labels)
        counts = seen + fitting.as_prior(prior, states)
        chain = object.__new__(FittedChain)
        MarkovChain.__init__(chain, fitting.estimate(counts, states, reversible), states.given)
        vars(chain).update(counts=counts, _reversible=bool(reversible))
        return chain

    @property
    def labels(self) -> list[Any]:
        """The states, in the matrix's order."""
        return list(self._states.labels)

    def communicating_classes(self) -> list[list[Any]]:
        """The largest sets of states that can all reach one another."""
        return self._classes(recurrent_only=False)

    def recurrent_classes(self) -> list[list[Any]]:
        """The communicating classes that are never left."""
        return self._classes(recurrent_only=True)

    def is_irreducible(self) -> bool:
        """Whether every state can reach every other."""
        return len(self._structure.recurrent) == 1

    @property
    def period(self) -> int:
        """The period; with several recurrent classes, the least common multiple of theirs."""
        return self._structure.period

    def stationary(self) -> Array:
        """The one law π with πP = π."""
        return self._result(self._law())

    def stationary_laws(self) -> Array:
        """The stationary law of each recurrent class, in rows. All others are their mixtures."""
        return self._result(self._class_laws())

    def distribution(self, steps: ArrayLike, start: Any = None) -> Array:
        """The law after `steps` from `start`, a state or a law; with no `start`, the matrix P^t.

        For an array of `steps`, the results are stacked.
        """
        return self._result(self._after(steps, start, lambda laws: laws))

    def limit(self, start: Any = None, *, average: bool = False) -> Array:
        """The limit of `distribution`; or of its `average` over time, which always exists."""
        laws = self._start_laws(start)
        if self._traced:
            return self._average(laws) if average else dense.mix(laws, dense.limit(self._stored))
        if not average and self.period > 1:
            raise ValueError(
                f"This chain has period {self.period}, so its law cycles and has no limit. "
                "For the share of time spent in each state, use limit(average=True)."
            )
        return self._result(self._average(laws))

    def is_reversible(self) -> Any:
        """Whether π_i P_ij = π_j P_ji for every pair of states, to a relative 1e-5."""
        answer = self._solver.is_reversible(self._working)
        return answer if is_traced(answer) else bool(answer)

    def balance_residual(self, weights: ArrayLike | None = None) -> Array:
        """The largest `|π_i P_ij - π_j P_ji|`, for π stationary or in proportion to `weights`."""
        if weights is None:
            law = self._law()
        else:
            weights = labelled.by_state(weights, self._states, "weights")
            law = normalize(self._per_state(checks.as_weights(weights, "weights"), "weights"))
        flows = self._working * law[:, None]
        imbalance = abs(flows - flows.T)
        return self._result(imbalance.max() if is_sparse(imbalance) else largest(imbalance))

    def reversed(self) -> "MarkovChain":
        """The stationary chain, run backwards in time."""
        if not self._traced and not self._structure.recurrent.all():
            raise ValueError(
                "A chain with transient states cannot be reversed, as they have no stationary "
                "weight. Restrict it to its recurrent_classes()."
            )
        matrix = self._solver.reversal(self._working)
        checks.solved(matrix.data if is_sparse(matrix) else matrix)
        return MarkovChain(self._like_stored(matrix), self._states.given)

    def spectral_gap(self) -> Array:
        """`1 - |λ₂|`: in the end, each step shrinks the distance to stationarity by this share."""
        if not self._traced and (self.period > 1 or self._structure.recurrent.sum() > 1):
            return self._result(np.zeros(()))
        return self._result(self._solver.spectral_gap(self._working))

    def distance(self, steps: ArrayLike, start: Any = None) -> Array:
        """The total variation distance to stationarity, from `start` or from the worst state."""
        law = self._law()
        return self._result(self._after(steps, start, lambda x: powers.total_variation(x, law)))

    def mixing_time(self, epsilon: float = 0.25, start: Any = None) -> Any:
        """The fewest steps after which `distance` is at most `epsilon`, or infinity.

        It is an `int`, except under a trace.
        """
        laws, law = self._start_laws(start), self._law()
        least = (
            64 * np.finfo(jnp.result_type(float) if is_traced((laws, law, epsilon)) else float).eps
        )
        if not is_traced(epsilon) and not least <= epsilon < 1:
            raise ValueError(f"epsilon must be from {least:.0e} to under 1, but got {epsilon}.")
        time = self._powers.mixing_time(self._working, laws, law, self._operand(epsilon))
        return time if is_traced(time) else int(time) if time < math.inf else math.inf

    def hitting_times(self, targets: Any) -> Array:
        """From each state, the mean steps to any of `targets`; infinite if it may miss them.

        `targets` is a state, several, or a boolean mask over the states.
        """
        mask = arguments.as_mask(targets, self._states)
        if is_traced(mask):
            return self._result(self._solver.hitting_times(self._working, self._operand(mask)))
        indices = self._indices(targets)
        target = namespace(indices).isin(np.arange(self.size), indices)
        return self._result(self._solver.hitting_times(self._working, target), indices)

    def absorption_probabilities(self, targets: Any = None) -> Array:
        """From each state (rows), the chance of ending in each recurrent class (columns).

        Given `targets`, the columns are instead the chances of reaching each of them before any of
        the others. Those of a set or a mask are in the matrix's order. A single target gives a
        vector: the chance of ever reaching it.
        """
        if targets is None:
            return self._result(self._first_reached(self._class_columns()))
        indices = self._indices(targets)
        self._check_table(indices.size)
        chances = self._first_reached(np.arange(self.size)[:, None] == indices)
        return self._result(chances[:, 0] if self._states.is_one(targets) else chances, indices)

    def asymptotic_variance(self, values: ArrayLike | Callable[[Any], Any]) -> Array:
        """The limit of t times the variance of an average over t steps.

        `values` holds a number for each state, or is a function of the label.
        """
        numbers = [values(label) for label in self._states.labels] if callable(values) else values
        numbers = labelled.by_state(numbers, self._states, "values")
        array = self._per_state(checks.as_finite(numbers, "values"), "values")
        variance = self._solver.asymptotic_variance(self._working, array, self._law())
        return self._result(variance)

    def __call__(self, key: jax.Array, state: Any) -> Any:
        """One step: the chain as a kernel."""
        key, index = refuse_discrete(random.as_key(key), self._dense), self._states.index(state)
        if np.ndim(index):
            raise ValueError("A kernel takes one state. For several, use jax.vmap or simulate.")
        if self._traced:
            following = simulation.step_in_row(self._stored[index], key, index < self.size)
        else:
            following = simulation.step(self._tables, key, index, self.size)
        return self._states.like(state, following)

    def simulate(
        self,
        key: jax.Array,
        steps: int,
        start: Any = None,
        chains: int | None = None,
        *,
        engine: str = "auto",
    ) -> Array:
        """The state after each step, shaped (chain, step), at a constant cost a step.

        `start` is one state, by default the first; one for each chain; or a law, as floats, from
        which each chain draws its own. It is not recorded.
        Labels that are not numbers come in a NumPy array.
        """
        key, steps = (
            refuse_discrete(random.as_key(key), self._dense),
            settings.whole(steps, "steps"),
        )
        if start is None:
            first: Array = np.int32(0)
        elif arguments.is_law(start, self._states, chains):
            law = self._given_law(start)
            first = simulation.drawn_starts(refuse_discrete(key, law), law, chains)
        else:
            first = self._states.index(labelled.values(start))
        starts = simulation.as_starts(first, chains, steps)
        numeric = self._states.numbers is not None
        if not numeric and is_traced((key, starts, self._stored)):
            raise TypeError(
                "These labels cannot go in a JAX array, so their paths cannot be traced. Simulate "
                "jm.MarkovChain(chain.matrix), whose states are indices."
            )
        paths = simulation.paths(self._tables, key, starts, steps, engine)
        if is_traced((starts, self._stored)):
            valid = (starts < self.size) & (bool(self._sparse) or ~jnp.isnan(self._dense).any())
            paths = jnp.where(valid[:, None], paths, self.size)
            return self._states.values(paths)
        if self._states.given is None:
            return paths
        return self._states.values(paths) if numeric else self._states.array[np.asarray(paths)]

    def _classes(self, recurrent_only: bool) -> list[list[Any]]:
        labels = self._states.labels
        return [[labels[i] for i in c.tolist()] for c in self._structure.members(recurrent_only)]

    def _after(self, steps: Any, start: Any, measure: Callable[[Array], Array]) -> Array:
        """`measure` of the law at each of `steps`."""
        laws, times = self._start_laws(start), self._operand(checks.as_steps(steps))
        return powers.at_times(self._powers.advance, measure, self._working, laws, times)

    def _start_laws(self, start: Any) -> Array:
        """A law; or for a `start` of None, one for each state."""
        if start is None:
            if is_sparse(self._working):
                raise ValueError(
                    f"From all {self.size:,} states at once, this needs a dense matrix. "
                    "Pass start: a state, or a law."
                )
            return np.eye(self.size, dtype=self._working.dtype)
        if self._states.is_one(start):
            here = self._per_state(np.arange(self.size) == self._indices(start), "start")
            return namespace(here).where(here.any(), here, np.nan)
        return self._per_state(self._given_law(start), "start")

    def _given_law(self, start: Any) -> Array:
        weights = checks.as_weights(labelled.by_state(start, self._states, "start", 0), "start")
        return checks.as_laws(checks.per_state(weights, self.size, "start"), "start")

    def _indices(self, targets: Any) -> Array:
        mask = arguments.as_mask(targets, self._states)
        checks.require_concrete(mask, "A mask of targets sets how many columns there are, so it")
        listed = labelled.values(targets)
        found = self._states.index(listed) if mask is None else np.flatnonzero(mask)
        indices = self._operand(found).reshape(-1)
        if not indices.size:
            raise ValueError("targets must hold at least one state, but is empty.")
        return indices


class FittedChain(MarkovChain):
    """What `MarkovChain.fit` returns. `counts` holds the moves seen, plus the prior."""

    counts: Any = None
    _reversible: bool = static()

    def __init__(self) -> None:
        raise TypeError("A FittedChain is made by MarkovChain.fit(sequences).")

    def __repr__(self) -> str:
        return MarkovChain.__repr__(self)

    def posterior(self, key: jax.Array, draws: int = 1000) -> jax.Array:
        """Independent posterior draws of the matrix, shaped (draw, state, state).

        A move with no count is impossible in every draw; in a reversible fit, only if the move
        back has none either.
        """
        draws = settings.whole(draws, "draws")
        return fitting.posterior(random.as_key(key), self.counts, draws, self._reversible)
