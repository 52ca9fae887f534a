"""The exact matrices of Metropolis-Hastings and Gibbs."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from jmcmc import MarkovChain
from tests.markov import chains

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.quick
@pytest.mark.parametrize("form", [list, sparse.csr_array, MarkovChain])
def test_metropolis_hastings_by_hand(form):
    # 0 -> 2 is one-way, and state 3 has no weight.
    proposal = [[0, 0.5, 0.25, 0.25], [0.1, 0.4, 0.5, 0], [0, 1, 0, 0], [0, 0, 0.5, 0.5]]
    chain = MarkovChain.metropolis_hastings([1, 2, 4, 0], form(proposal))
    expected = [[0.8, 0.2, 0, 0], [0.1, 0.4, 0.5, 0], [0, 0.25, 0.75, 0], [0, 0, 0.5, 0.5]]
    np.testing.assert_allclose(chain.distribution(1), expected)
    np.testing.assert_allclose(chain.stationary(), np.array([1, 2, 4, 0]) / 7)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.lists(st.sampled_from([0, 1e-200, 1, 3, 1e200]), min_size=2, max_size=8).filter(any),
    st.integers(0, 999),
)
def test_metropolis_hastings_is_in_detailed_balance(weights, seed):
    rng, size = np.random.default_rng(seed), len(weights)
    proposal = chains.stochastic(
        rng.random((size, size)) * (rng.random((size, size)) < 0.6) + np.eye(size)
    )
    flows = np.array(weights)[:, None] * MarkovChain.metropolis_hastings(weights, proposal).matrix
    np.testing.assert_allclose(flows, flows.T, rtol=1e-12, atol=1e-100)


def test_a_proposal_that_is_always_accepted_keeps_its_period():
    star = [[0, 0.1, 0.2, 0.7], [1, 0, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0]]
    assert MarkovChain.metropolis_hastings([3, 0.3, 0.6, 2.1], star).period == 2


def test_gibbs_samples_its_table_and_is_reversible_only_in_random_order():
    table = np.random.default_rng(0).exponential(size=(2, 3, 2))
    table[1, :, 0] = 0
    for order in ("systematic", "random", "single"):
        chain = MarkovChain.gibbs(table, order)
        np.testing.assert_allclose(chain.stationary(), table.ravel() / table.sum())
        assert chain.is_reversible() == (order != "systematic")
    first_row = MarkovChain.gibbs([[1, 2], [3, 4]]).matrix[0]
    np.testing.assert_allclose(
        first_row, [1 / 4 * 1 / 3, 1 / 4 * 2 / 3, 3 / 4 * 3 / 7, 3 / 4 * 4 / 7]
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda weights: MarkovChain.metropolis_hastings(
            weights, chains.positive(np.random.default_rng(0), 4)
        ),
        lambda weights: MarkovChain.gibbs(weights.reshape(2, 2)),
    ],
)
def test_gradients_in_the_weights_match_finite_differences(build):
    def spread(weights):
        return (build(weights).matrix ** 2).sum()

    weights = np.array([1.0, 2.5, 0.4, 3.0])
    expected = [(spread(weights + h) - spread(weights - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(jax.jit(jax.grad(spread))(weights), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarkovChain.metropolis_hastings([1, -1], np.eye(2)), r"weights\[1\] is -1"),
        (lambda: MarkovChain.metropolis_hastings([0, 0], np.eye(2)), "positive entry"),
        (lambda: MarkovChain.metropolis_hastings([1, 1, 1], np.eye(2)), "each of 2 states"),
        (lambda: MarkovChain.metropolis_hastings([1, 1], np.ones((2, 2))), "row of proposal"),
        (lambda: MarkovChain.gibbs(np.ones((2, 2)), "sweep"), "systematic"),
        (lambda: MarkovChain.gibbs(np.ones((2,) * 10), "random"), "too much work"),
        (lambda: MarkovChain.gibbs(np.ones((100, 100))), "at most 4096"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
