"""The numeric quantities under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import MarkovChain
from tests.markov import chains

VALUES = np.arange(6.0) ** 2
SMOOTH = {
    "stationary": lambda chain: chain.stationary(),
    "limit": lambda chain: chain.limit(),
    "distance": lambda chain: chain.distance([1, 3], start=2),
    "gap": lambda chain: chain.spectral_gap(),
    "hitting": lambda chain: chain.hitting_times([1, 4]),
    "absorption": lambda chain: chain.absorption_probabilities([1, 4]),
    "variance": lambda chain: chain.asymptotic_variance(VALUES),
    "reversed": lambda chain: chain.reversed().matrix,
    "residual": lambda chain: chain.balance_residual(),
}
EVERY = {
    **SMOOTH,
    "mixing": lambda chain: chain.mixing_time(0.01),
    "reversible": lambda chain: chain.is_reversible(),
}


def test_jit_and_vmap_match_concrete_chains_and_give_nan_for_their_errors():
    rng = np.random.default_rng(0)
    kinds = (chains.positive, chains.transient, chains.periodic, chains.reducible)
    matrices = [kind(rng, 6) for kind in kinds]
    matrices += [chains.walk([0.2] * 5, [0.7] * 5).toarray(), 0.9 * matrices[0]]
    batch = jax.vmap(MarkovChain)(np.stack(matrices))
    traced = jax.jit(jax.vmap(lambda chain: {name: f(chain) for name, f in EVERY.items()}))(batch)
    for name, function in EVERY.items():
        for matrix, got in zip(matrices, np.asarray(traced[name]), strict=True):
            try:
                expected = function(MarkovChain(matrix))
            except ValueError:
                assert not got if got.dtype == bool else np.isnan(got).all(), name
            else:
                np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-6, err_msg=name)


def test_a_large_batch_of_small_chains():
    rng = np.random.default_rng(0)
    matrices = rng.dirichlet(np.ones(4), size=(2500, 4))
    solve = jax.jit(jax.vmap(lambda matrix: MarkovChain(matrix).stationary()))
    # One chain with transient states takes the whole batch off the shortcut.
    for last in (chains.positive(rng, 4), chains.transient(rng, 4)):
        matrices[-1] = last
        expected = np.linalg.matrix_power(matrices, 2**20)[:, 0]
        np.testing.assert_allclose(solve(matrices), expected, rtol=1e-5, atol=1e-12)
    nested = jax.vmap(solve)(matrices.reshape(2, -1, 4, 4))
    np.testing.assert_allclose(nested.reshape(-1, 4), expected, rtol=1e-5, atol=1e-12)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_match_finite_differences(name):
    rng = np.random.default_rng(2)
    weights = chains.positive(rng, 6)

    def total(weights):
        return (SMOOTH[name](MarkovChain(chains.stochastic(weights))) ** 2).sum()

    gradient = jax.jit(jax.grad(total))(weights)
    for step in 1e-6 * weights * rng.normal(size=(3, 6, 6)):
        difference = (total(weights + step) - total(weights - step)) / 2
        np.testing.assert_allclose((np.asarray(gradient) * step).sum(), difference, rtol=1e-5)


@pytest.mark.quick
def test_tiny_rates_and_their_gradient_in_float32():
    def first(rate):
        return MarkovChain([[1 - rate, rate], [2e-25, 1]]).stationary()[0]

    value, slope = jax.jit(jax.value_and_grad(first))(1e-25)
    np.testing.assert_allclose([value, slope], [2 / 3, -2 / 9 * 1e25], rtol=1e-5)


def test_the_derivative_in_a_move_that_is_now_impossible():
    def last(rate):
        return MarkovChain([[1 - rate, rate], [0.5, 0.5]]).stationary()[1]

    both = jax.jit(lambda rate: (jax.grad(last)(rate), jax.jacfwd(jax.grad(last))(rate)))
    np.testing.assert_allclose(both(0.0), [2, -8], rtol=1e-5)


def test_every_derivative_of_a_queue_whose_law_spans_100_decades():
    matrix = chains.walk([0.1] * 139, [0.6] * 139).toarray()
    length, law = np.arange(140.0), 5 / 6 * 6.0 ** -np.arange(140)
    # A move from i to j adds π_i (g_j - (Pg)_i) to the mean, where g solves Poisson's equation.
    sums = np.linalg.solve(np.eye(140) - matrix + law, length - law @ length)
    expected = law[:, None] * (sums - (matrix @ sums)[:, None])
    found = jax.jit(jax.grad(lambda matrix: MarkovChain(matrix).stationary() @ length))(matrix)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_an_escape_too_rare_for_the_floats_is_not_called_impossible():
    def chance(matrix):
        return MarkovChain(matrix).absorption_probabilities(0)

    matrix = chains.walk([0.9] * 59, [1e-2] * 59).toarray()
    np.testing.assert_allclose(chance(matrix), 1, rtol=1e-6)
    assert np.isnan(jax.jit(chance)(matrix)).all()
    with pytest.raises(ArithmeticError, match="under 1e-308"):
        chance(chains.walk([0.9] * 59, [1e-9] * 59).toarray())


def test_two_wells_across_a_barrier_beyond_the_range_of_float32():
    up = np.repeat([0.02, 0.5], 70)  # The weights fall by a factor of 1e98, and rise again.
    chain = MarkovChain(chains.walk(up, up[::-1]).toarray())
    law = jax.jit(MarkovChain.stationary)(chain)
    np.testing.assert_allclose([law[0], law[-1]], 0.48, rtol=1e-4)


def test_traced_arguments_of_a_concrete_chain():
    chain = MarkovChain([[0.9, 0.1], [0.5, 0.5]], labels=[20, 10])

    @jax.jit
    def ask(steps, state):
        return chain.distribution(steps, state), chain.hitting_times(state)

    np.testing.assert_allclose(ask(1, 10), [[0.5, 0.5], [10, 0]], rtol=1e-5)
    assert np.isnan(ask(1, 0)).all()


@pytest.mark.usefixtures("float64")
def test_float32_is_kept_when_float64_is_on():
    chain = MarkovChain(jnp.array([[0.9, 0.1], [0.5, 0.5]], "float32"))
    traced = jax.eval_shape(lambda c: (c.stationary(), c.distance(2), c.mixing_time()), chain)
    assert {x.dtype.name for x in (*traced, chain.stationary(), chain.matrix)} == {"float32"}


@pytest.mark.quick
def test_traced_labels_and_wide_rows_are_found():
    labels, turn = np.arange(100, 80, -1), np.roll(np.eye(20), 1, 1)

    @jax.jit
    def following(matrix, states):
        return MarkovChain((matrix + matrix @ turn) / 2, labels).simulate(key, 1, states)

    key = jax.random.key(0)
    steps = (np.tile(labels, 10) - following(turn, np.tile(labels, 10))[:, 0]) % 20
    assert set(steps.tolist()) == {1, 2}
