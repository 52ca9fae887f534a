"""A chain's matrix, dense, sparse or traced: which solver it goes to, and what is kept of it."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.markov import alias, checks, dense, powers
from jmcmc.markov.arrays import DENSE_STATES, Array, is_sparse, normalize
from jmcmc.markov.structure import Classes, analyse
from jmcmc.pytree import Frozen, is_traced, namespace, static

_MOST_ENTRIES = 2**28  # in a table by state and class


@dataclass(frozen=True, eq=False)
class _Fixed:
    """A SciPy matrix, which JAX cannot trace, hashed by identity so that it can be static."""

    matrix: Any


class Matrix(Frozen):
    """The part of `MarkovChain` that knows no labels. One of the two fields holds the matrix."""

    _dense: Any
    _sparse: _Fixed | None = static()

    def __init__(self, matrix: Any) -> None:
        matrix = checks.as_transition_matrix(matrix, "matrix")
        if is_sparse(matrix):
            vars(self).update(_dense=None, _sparse=_Fixed(matrix))
        else:
            vars(self).update(_dense=matrix, _sparse=None)

    @property
    def matrix(self) -> Any:
        """The transition matrix, with rows that sum to 1, as a JAX array or a SciPy CSR array."""
        return self._sparse.matrix if self._sparse else jnp.asarray(self._dense)

    @property
    def size(self) -> int:
        """The number of states."""
        return (self._sparse.matrix if self._sparse else self._dense).shape[-1]

    @property
    def _traced(self) -> bool:
        return is_traced(self._dense)

    @property
    def _stored(self) -> Any:
        """The matrix as it was given, with its rows rescaled."""
        if self._sparse:
            return self._sparse.matrix
        if self._dense.ndim != 2:
            raise ValueError("This is a batch of chains. Call its methods inside jax.vmap.")
        return self._dense

    @functools.cached_property
    def _working(self) -> Any:
        """The matrix to compute with: float64 if it is concrete, and dense unless it is large."""
        matrix = self._stored
        if self._sparse:
            return matrix.toarray() if self.size <= DENSE_STATES else matrix
        if is_traced(matrix):
            return matrix
        exact = matrix.dtype == np.float64
        return np.asarray(matrix) if exact else normalize(np.asarray(matrix, np.float64))

    @property
    def _solver(self) -> ModuleType:
        """`dense` or `sparse`, which have the same functions."""
        if not is_sparse(self._working):
            return dense
        from jmcmc.markov import sparse  # It imports SciPy's solvers, which is slow.

        return sparse

    @property
    def _powers(self) -> ModuleType:
        return self._solver if is_sparse(self._working) else powers

    @functools.cached_property
    def _structure(self) -> Classes:
        if self._traced:
            raise TypeError(
                "Classes and periods need a concrete matrix, not one traced by jit, vmap or grad. "
                "Find them outside, and pass the states that you need as targets."
            )
        return analyse(self._stored)

    @property
    def _tables(self) -> alias.Tables:
        return alias.build(self._stored) if self._traced else self._concrete_tables

    @functools.cached_property
    def _concrete_tables(self) -> alias.Tables:
        with jax.ensure_compile_time_eval():
            return jax.device_put(alias.build(self._stored if self._sparse else self._working))

    def _class_columns(self) -> np.ndarray:
        """Whether each state is in each recurrent class."""
        classes, recurrent, _ = self._structure
        self._check_table(recurrent.sum())
        return classes[:, None] == np.flatnonzero(recurrent)

    def _class_laws(self) -> np.ndarray:
        columns = self._class_columns()
        laws = np.zeros(columns.T.shape)
        for law, inside in zip(laws, columns.T, strict=True):
            law[inside] = checks.solved(self._solver.stationary(self._working[inside][:, inside]))
        return laws

    @functools.cached_property
    def _concrete_law(self) -> np.ndarray:
        law = self._solver.stationary(self._working)
        if np.isnan(law).any() and (count := self._structure.recurrent.sum()) > 1:
            raise ValueError(
                f"This chain has {count} recurrent classes, so it has no single stationary law. "
                "Use stationary_laws() for that of each class, or limit(start) for where it ends."
            )
        return checks.solved(law)

    def _law(self) -> Array:
        return dense.stationary(self._stored) if self._traced else self._concrete_law

    def _average(self, laws: Array) -> Array:
        """The long-run share of time in each state, from each of `laws`."""
        if self._traced:
            return dense.mix(laws, dense.long_run_average(self._stored))
        if self._structure.recurrent.sum() == 1:
            return laws.sum(-1, keepdims=True) * self._law()
        absorbed = dense.mix(laws, self._first_reached(self._class_columns()))
        return dense.mix(absorbed, self._class_laws())

    def _first_reached(self, targets: Array) -> Array:
        return checks.solved(self._solver.first_reached(self._working, targets))

    def _check_table(self, columns: int) -> None:
        if self._sparse and self.size * columns > _MOST_ENTRIES:
            raise ValueError(
                f"A table of {self.size:,} states by {columns:,} classes or targets is past the "
                f"limit of {_MOST_ENTRIES:,} entries. Merge states that you need not tell apart."
            )

    def _per_state(self, array: Array, name: str) -> Array:
        array, dtype = self._operand(checks.per_state(array, self.size, name)), self._working.dtype
        return array.astype(jax.dtypes.canonicalize_dtype(dtype) if is_traced(array) else dtype)

    def _operand(self, value: Any) -> Any:
        """An argument as NumPy's, unless it is traced."""
        if is_sparse(self._working):
            checks.require_concrete(value, "With a large sparse matrix, arguments")
        return value if is_traced(value) else np.asarray(value)

    def _like_stored(self, matrix: Any) -> Any:
        if self._sparse:
            return type(self._sparse.matrix)(matrix)
        return matrix.astype(self._dense.dtype)

    def _result(self, array: Array, targets: Array | None = None) -> Array:
        """A JAX array of the matrix's dtype; for a SciPy matrix, a NumPy array of float64."""
        if isinstance(targets, jax.core.Tracer):
            array *= jnp.where(jnp.max(targets) < self.size, 1, jnp.nan)
        if self._sparse:
            return array
        dtype = jax.dtypes.canonicalize_dtype(self._dense.dtype)
        return jnp.asarray(namespace(array).asarray(array, dtype))
