"""Sparse chains, by each route that a large one can take."""

import jax
import numpy as np
import pytest
from scipy import sparse

from jmcmc import MarkovChain
from jmcmc.markov import matrix as matrix_module
from jmcmc.markov import reduction
from jmcmc.markov import sparse as sparse_module
from tests.markov import chains

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(params=["eliminated", "iterated"])
def treated_as_large(request, monkeypatch):
    """Small chains take the routes of large ones, so that dense answers can check them."""
    for module in (matrix_module, reduction, sparse_module):
        monkeypatch.setattr(module, "DENSE_STATES", 4)
    if request.param == "iterated":
        monkeypatch.setattr(reduction, "_LEAST_PROGRESS", 1)
    return request.param


def ring(rng, size):
    moves = sum(rng.random((size, 1)) * np.roll(np.eye(size), hop, 1) for hop in (-1, 0, 1, 2))
    return chains.stochastic(moves)


def line(rng, size):
    return chains.walk(*rng.uniform(0.2, 0.5, (2, size - 1))).toarray()


@pytest.mark.usefixtures("treated_as_large")
@pytest.mark.parametrize(
    "kind", [ring, line, chains.reducible, chains.transient, chains.periodic, chains.scattered]
)
def test_sparse_answers_match_dense_ones(kind):
    rng = np.random.default_rng(3)
    matrix, values = kind(rng, 30), rng.normal(size=30)
    questions = [
        lambda chain: chain.stationary_laws(),
        lambda chain: chain.limit(7, average=True),
        lambda chain: chain.distribution([5, 2], 7),
        lambda chain: chain.hitting_times([3, 20]),
        lambda chain: chain.absorption_probabilities([3, 20]),
        lambda chain: chain.absorption_probabilities(),
        lambda chain: chain.is_reversible(),
        lambda chain: chain.spectral_gap(),
    ]
    dense, large = MarkovChain(matrix), MarkovChain(sparse.csr_array(matrix))
    if len(dense.recurrent_classes()) == 1:
        questions += [
            lambda chain: chain.asymptotic_variance(values),
            lambda chain: chain.balance_residual(),
            lambda chain: chain.mixing_time(start=7),
        ]
    if dense.is_irreducible():
        questions.append(lambda chain: chain.reversed().distribution(1, 7))
    for question in questions:
        np.testing.assert_allclose(question(large), question(dense), rtol=1e-7, atol=1e-11)


def test_a_nearly_reducible_chain_is_right_or_refused(treated_as_large):
    matrix = chains.nearly_reducible(np.random.default_rng(0), 30)
    large = MarkovChain(sparse.csr_array(matrix))
    if treated_as_large == "iterated":
        with pytest.raises(ArithmeticError, match="nearly reducible"):
            large.stationary()
    else:
        np.testing.assert_allclose(large.stationary(), MarkovChain(matrix).stationary())


@pytest.mark.quick
def test_a_long_queue_with_batch_arrivals():
    """It is not reversible, and its law spans thousands of orders of magnitude."""
    size = 50_000
    moves = sparse.diags_array([0.6, 0.1, 0.1], offsets=[-1, 1, 2], shape=(size, size)).tocsr()
    chain = MarkovChain(moves + sparse.diags_array(1 - moves.sum(1)))
    law = chain.stationary()
    assert abs(law @ chain.matrix - law).sum() < 1e-14
    np.testing.assert_allclose(law[0], 1 - 0.3 / 0.6)  # the idle share of a queue
    np.testing.assert_allclose(chain.hitting_times(0)[:100], np.arange(100) / 0.3)
    paths = np.asarray(chain.simulate(jax.random.key(0), 100, start=30_000, chains=2))
    assert set(np.diff(paths).ravel()) == {-1, 0, 1, 2}
    with pytest.raises(ValueError, match="Pass start"):
        chain.limit()
    with pytest.raises(ValueError, match="one step at a time"):
        chain.distribution(10**9, 0)
