"""Alias tables, the kernel and `simulate`."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from jmcmc import MarkovChain
from jmcmc.markov import alias
from tests.markov import chains
from tests.markov.frequencies import follows

KEY = jax.random.key(0)
MATRIX = np.array([[0.3, 0.699995, 0], [0.05, 0.15, 0.8], [0.5, 0, 0.5]])


def implied(tables):
    """The probabilities with which dense tables draw each state."""
    thresholds, aliases = np.moveaxis(np.asarray(tables.slots), -1, 0)
    own = thresholds / 2**31
    rows = own.copy()
    np.add.at(rows, (np.arange(len(own))[:, None], aliases), 1 - own)
    return rows / own.shape[1]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(
    st.lists(st.sampled_from([0, 0, 1, 1, 2, 3, 1e-6, 0.1, 50]), min_size=1, max_size=40).filter(
        any
    )
)
def test_alias_tables_hold_the_row_exactly(weights):
    row = chains.stochastic(np.array([weights], float))
    found = implied(alias.build(row))
    np.testing.assert_allclose(found, row, atol=1e-9)
    assert not found[row == 0].any()


def test_traced_alias_tables_never_give_an_impossible_state():
    rng = np.random.default_rng(0)
    rows = chains.stochastic(rng.integers(3, size=(50, 300)) * (rng.random((50, 300)) < 0.7))
    found = implied(jax.jit(alias.build)(rows))
    np.testing.assert_allclose(found, rows, atol=2e-7)
    assert not found[rows == 0].any()


@pytest.mark.quick
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_paths_follow_the_matrix(form):
    chain = MarkovChain(form(MATRIX), labels=[30, 10, 20])
    paths = np.asarray(chain.simulate(KEY, 2000, start=10, chains=64))
    assert paths.shape == (64, 2000)
    counts = MarkovChain.fit(paths, labels=chain.labels).counts
    assert follows(counts, MATRIX)
    assert not follows(counts, 0.97 * MATRIX + 0.03 * np.eye(3))
    # Neighbouring chains are independent. Their states' correlation has an sd of about 0.004.
    assert abs(np.corrcoef(paths[1:].ravel(), paths[:-1].ravel())[0, 1]) < 0.02


def test_a_path_depends_only_on_the_key_and_the_chains_number():
    chain = MarkovChain(MATRIX)
    many = np.asarray(chain.simulate(KEY, 50, chains=8))
    np.testing.assert_array_equal(chain.simulate(KEY, 20, [0, 0], engine="scan"), many[:2, :20])
    traced = jax.jit(lambda chain, start: chain.simulate(KEY, 50, start, 8))
    np.testing.assert_array_equal(traced(chain, 0), many)
    assert (traced(chain, 3) < 0).all()


@pytest.mark.parametrize("traced", [False, True])
def test_the_chain_is_a_kernel(traced):
    chain = MarkovChain(MATRIX, labels=[30, 10, 20])
    before = np.tile(np.int32([30, 10, 20]), 20_000)
    keys = jax.random.split(KEY, len(before))
    if traced:
        after = jax.jit(jax.vmap(MarkovChain.__call__, (None, 0, 0)))(chain, keys, before)
    else:
        after = jax.jit(jax.vmap(chain))(keys, before)
    counts = [
        [np.sum((before == i) & (np.asarray(after) == j)) for j in chain.labels]
        for i in chain.labels
    ]
    assert follows(np.array(counts), MATRIX)


def test_labels_that_are_not_numbers():
    chain = MarkovChain([[0, 1], [1, 0]], labels=["tick", "tock"])
    assert chain.simulate(KEY, 3, "tock").tolist() == [["tick", "tock", "tick"]]
    assert chain(KEY, "tick") == "tock"
    assert jax.jit(chain)(KEY, 0) == 1
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda key: chain.simulate(key, 3))(KEY)
    pairs = MarkovChain([[0, 1], [1, 0]], labels=[(0, 1), (1, 0)])
    assert pairs.simulate(KEY, 3, (1, 0))[0, 0] == pairs(KEY, (1, 0)) == (0, 1)


def test_paths_are_not_differentiated():
    def mean(rate):
        return MarkovChain([[1 - rate, rate], [0.5, 0.5]], [0.5, 1.5]).simulate(KEY, 9).mean()

    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(mean), 0.1)


@pytest.mark.parametrize(
    "draw",
    [
        lambda p: MarkovChain([[1 - p, p], [0.5, 0.5]]).simulate(KEY, 5),
        lambda p: MarkovChain([[1 - p, p], [0.5, 0.5]])(KEY, 0),
        lambda p: MarkovChain(np.eye(2)).simulate(KEY, 5, [1 - p, p]),
    ],
)
def test_integer_paths_refuse_a_derivative(draw):
    with pytest.raises(TypeError, match="stop_gradient"):
        jax.eval_shape(jax.grad(lambda p: draw(p).mean()), 0.1)
    assert jax.grad(lambda p: p * (draw(jax.lax.stop_gradient(p)).min() + 1))(0.1) >= 1
