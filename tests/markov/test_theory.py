"""Concrete dense chains, against QuantEcon and against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from jmcmc import MarkovChain
from tests.markov import chains

quantecon = pytest.importorskip("quantecon")
pytestmark = pytest.mark.usefixtures("float64")
WEATHER = [[0.9, 0.1], [0.5, 0.5]]
RUIN = [[1, 0, 0], [0.4, 0, 0.6], [0, 0, 1]]


def close(got, expected, rtol=1e-9, atol=0):
    np.testing.assert_allclose(got, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("size", [9, 150])
@pytest.mark.parametrize("kind", chains.KINDS)
def test_agrees_with_quantecon(kind, size):
    matrix = kind(np.random.default_rng(size), size)
    ours, theirs = MarkovChain(matrix), quantecon.MarkovChain(matrix)
    assert ours.communicating_classes() == sorted(c.tolist() for c in theirs.communication_classes)
    assert ours.recurrent_classes() == sorted(c.tolist() for c in theirs.recurrent_classes)
    assert (ours.period, ours.is_irreducible()) == (theirs.period, theirs.is_irreducible)
    laws = theirs.stationary_distributions[np.argsort([c[0] for c in theirs.recurrent_classes])]
    close(ours.stationary_laws(), laws, 1e-12)
    if len(laws) == 1:
        close(ours.stationary(), laws[0], 1e-12)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(1, 12), st.integers(0, 10**6))
def test_identities_hold_for_any_structure(size, seed):
    matrix = chains.scattered(np.random.default_rng(seed), size)
    chain = MarkovChain(matrix)
    lazy = np.linalg.matrix_power((matrix + np.eye(size)) / 2, 2**20)
    close(chain.limit(average=True), lazy, 1e-7, 1e-9)
    close(chain.absorption_probabilities() @ chain.stationary_laws(), lazy, 1e-7, 1e-9)
    times = np.asarray(chain.hitting_times(0))
    sure = np.isclose(chain.absorption_probabilities(0), 1, rtol=1e-12)
    assert (np.isfinite(times) == sure).all()
    close(times[1:][sure[1:]], (1 + matrix[:, sure] @ times[sure])[1:][sure[1:]])


@pytest.mark.quick
@pytest.mark.parametrize("form", [list, np.array, jnp.array, sparse.csr_array, sparse.coo_matrix])
def test_every_kind_of_input_gives_the_two_state_formulas(form):
    chain = MarkovChain(form(WEATHER), labels=["dry", "wet"])
    close(chain.stationary(), [5 / 6, 1 / 6])
    close(chain.limit(), [[5 / 6, 1 / 6]] * 2)
    close(chain.distribution(3, "wet")[1], 1 / 6 + 5 / 6 * 0.4**3)
    close(chain.distribution(7), np.linalg.matrix_power(WEATHER, 7))
    close(chain.distribution(1, [0.5, 0.5]), [0.7, 0.3])
    close(chain.distance([2, 0, 5]), 5 / 6 * 0.4 ** np.array([2, 0, 5]))
    close(chain.spectral_gap(), 0.6)
    close(chain.hitting_times("wet"), [10, 0])
    close(chain.asymptotic_variance(lambda day: day == "wet"), 5 / 36 * 1.4 / 0.6)
    assert (chain.mixing_time(), chain.mixing_time(0.01), chain.mixing_time(start="dry")) == (
        2,
        5,
        0,
    )
    assert chain.is_reversible()
    assert chain.balance_residual() < 1e-16
    assert chain.reversed().labels == ["dry", "wet"]


def test_rates_too_small_to_subtract():
    chain = MarkovChain([[1 - 1e-17, 1e-17], [2e-17, 1 - 2e-17]])
    close(chain.stationary(), [2 / 3, 1 / 3])
    close(chain.spectral_gap(), 3e-17)
    close(chain.hitting_times(1), [1e17, 0])
    close(chain.mixing_time(), math.log(8 / 3) / 3e-17)
    close(chain.distribution(10**17, 0)[1], (1 - math.exp(-3)) / 3)
    close(chain.asymptotic_variance([0, 1]), 4 / 9 / 3e-17)


def test_a_walk_with_absorbing_ends_has_two_laws():
    chain = MarkovChain(RUIN)
    close(chain.stationary_laws(), [[1, 0, 0], [0, 0, 1]])
    close(chain.limit(1), [0.4, 0, 0.6])
    close(chain.absorption_probabilities([2, 0]), [[0, 1], [0.6, 0.4], [1, 0]])
    close(chain.hitting_times({0, 2}), [0, 1, 0])
    close(chain.hitting_times(0), [0, np.inf, np.inf])
    assert chain.spectral_gap() == 0
    for ask in (chain.stationary, chain.mixing_time, chain.balance_residual):
        with pytest.raises(ValueError, match=r"2 recurrent classes.*stationary_laws"):
            ask()


def test_a_labelled_periodic_chain():
    chain = MarkovChain([[0, 1, 0], [0, 0, 1], [0, 1, 0]], labels=[10, 20, 30])
    assert chain.recurrent_classes() == [[20, 30]]
    assert chain.communicating_classes() == [[10], [20, 30]]
    assert (chain.period, chain.mixing_time()) == (2, math.inf)
    close(chain.stationary(), [0, 0.5, 0.5])
    close(chain.limit(10, average=True), [0, 0.5, 0.5])
    close(chain.hitting_times(30), [2, 1, 0])
    close(chain.asymptotic_variance([5, 0, 1]), 0, atol=1e-15)
    with pytest.raises(ValueError, match=r"period 2.*no limit"):
        chain.limit()
    with pytest.raises(ValueError, match="transient"):
        chain.reversed()


def test_a_general_chain_against_its_definitions():
    rng = np.random.default_rng(1)
    matrix, values = 0.97 * np.eye(7) + 0.03 * chains.positive(rng, 7), rng.normal(size=7)
    chain = MarkovChain(matrix)
    law = np.asarray(chain.stationary())
    close(chain.spectral_gap(), 1 - np.sort(abs(np.linalg.eigvals(matrix)))[-2])
    centred = values - law @ values
    fundamental = np.linalg.inv(np.eye(7) - matrix + law)
    close(
        chain.asymptotic_variance(values + 1e6),
        law * centred @ (2 * fundamental - np.eye(7)) @ centred,
        1e-8,
    )
    close(chain.reversed().matrix, matrix.T * law / law[:, None])
    assert not chain.is_reversible()
    flows = law[:, None] * matrix
    close(chain.balance_residual(), abs(flows - flows.T).max())
    time = chain.mixing_time(0.1)
    assert chain.distance(time) <= 0.1 < chain.distance(time - 1)


def test_a_faint_cycle_is_not_reversible():
    assert not MarkovChain([[1, 1e-12, 0], [0, 0, 1], [1, 0, 0]]).is_reversible()


def test_a_long_walk_with_drift_neither_overflows_nor_loses_its_gap():
    size, up, down = 400, 0.05, 0.9
    chain = MarkovChain(chains.walk([up] * (size - 1), [down] * (size - 1)).toarray())
    close(chain.stationary()[:200], (1 - up / down) * (up / down) ** np.arange(200))
    close(chain.spectral_gap(), up + down - 2 * math.sqrt(up * down) * math.cos(math.pi / size))
    assert chain.is_reversible()
    close(chain.reversed().matrix, chain.matrix)


@pytest.mark.parametrize("form", [list, sparse.csr_array])
@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0.9, 0.5], [0.1, 0.5]], "pass its transpose"),
        ([[0.3, 0.6], [0.5, 0.5]], "row 0 sums to 0.9"),
        ([[0.5, 0.5], [0.0, 0.0]], "row 1 sums to 0"),
        ([[1.1, -0.1], [0.5, 0.5]], r"matrix\[0, 1\] is -0.1"),
        ([[0.5, 0.5], [np.nan, 0.5]], r"matrix\[1, 0\] is nan"),
        ([[0.5, 0.5]], "square"),
    ],
)
def test_a_bad_matrix_is_refused(form, matrix, message):
    with pytest.raises(ValueError, match=message):
        MarkovChain(form(matrix))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: MarkovChain([[1], [0.5, 0.5]]), ValueError, "differ in length"),
        (lambda c: MarkovChain(np.ones((3, 1, 1))), ValueError, "jax.vmap"),
        (lambda c: MarkovChain([["a"]]), TypeError, "real numbers"),
        (lambda c: MarkovChain(WEATHER, ["a", "a"]), ValueError, "2 different values"),
        (lambda c: c.hitting_times(0), ValueError, "0 is not a state.*10, 20"),
        (lambda c: c.hitting_times([]), ValueError, "at least one"),
        (lambda c: c.distribution(-1), ValueError, "negative"),
        (lambda c: c.distribution(1.5), TypeError, "integer"),
        (lambda c: c.distribution(1, [1, 1]), ValueError, "sum to 1"),
        (lambda c: c.mixing_time(0), ValueError, "epsilon"),
        (lambda c: c.asymptotic_variance([1, 2, 3]), ValueError, "each of 2 states"),
        (lambda c: c.simulate(0, 5), TypeError, "JAX key"),
        (lambda c: c.simulate(jax.random.key(0), 0), ValueError, "from 1 to"),
        (lambda c: c.simulate(jax.random.key(0), 5, [10, 20], 3), ValueError, "each of the 3"),
        (lambda c: c.simulate(jax.random.key(0), 10**9, chains=99), ValueError, "in parts"),
        (lambda c: jax.jit(lambda c: c.period)(c), TypeError, "concrete matrix"),
    ],
)
def test_a_bad_argument_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(MarkovChain(WEATHER, [10, 20]))
