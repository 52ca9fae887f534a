"""Estimating a matrix from paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from jmcmc import MarkovChain

KEY = jax.random.key(0)


def with_counts(counts, **options):
    pairs = [[i, j] for (i, j), count in np.ndenumerate(counts) for _ in range(count)]
    return MarkovChain.fit(pairs, **options)


@pytest.mark.quick
def test_ragged_sequences_of_strings():
    chain = MarkovChain.fit([["sun", "sun", "rain"], ["rain", "sun", "sun", "sun"], ["rain"], []])
    assert chain.labels == ["rain", "sun"]
    np.testing.assert_array_equal(chain.counts, [[0, 1], [1, 3]])
    np.testing.assert_allclose(chain.matrix, [[0, 1], [0.25, 0.75]])
    np.testing.assert_allclose(jax.jit(lambda chain: chain.matrix)(chain), chain.matrix)


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, jnp.array, lambda x: np.array([x])])
def test_one_sequence_in_any_form(form):
    chain = MarkovChain.fit(form([7, 5, 5, 7, 5]), labels=[7, 5, 9], prior=1)
    np.testing.assert_array_equal(chain.counts, [[1, 3, 1], [2, 2, 1], [1, 1, 1]])


GAPPED = [2, 1, 1, None, 1, 2, 2, None, None, 2, 1, None]
HIDDEN = np.ma.masked_array([x or 9 for x in GAPPED], [x is None for x in GAPPED])


@pytest.mark.parametrize(
    "sequences",
    [
        GAPPED,
        HIDDEN,
        list(HIDDEN),
        HIDDEN.reshape(3, 4),
        [HIDDEN[:4], HIDDEN[4:]],
        [x or pd.NA for x in GAPPED],
        [x or np.nan for x in GAPPED],
        np.array(GAPPED, float),
        jnp.array(np.array(GAPPED, float)),
        pd.Series(GAPPED, dtype="Int64"),
        pd.Series(GAPPED, dtype="category"),
        pd.DataFrame(HIDDEN.reshape(3, 4)).astype("Int64"),
        {"first": GAPPED[:4], "second": GAPPED[4:], "unseen": [None, None]},
    ],
    ids=lambda sequences: type(sequences).__name__,
)
def test_gaps_break_a_sequence(sequences):
    chain = MarkovChain.fit(sequences)
    assert chain.labels == [1, 2]
    np.testing.assert_array_equal(chain.counts, [[1, 1], [2, 1]])


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_gaps_among_words(dtype):
    chain = MarkovChain.fit(pd.Series([x and "-ab"[x] for x in GAPPED], dtype=dtype))
    assert chain.labels == ["a", "b"]
    np.testing.assert_array_equal(chain.counts, [[1, 1], [2, 1]])


def test_a_state_that_is_never_left():
    with pytest.raises(ValueError, match=r"'end' is never left.*prior=1"):
        MarkovChain.fit(["a", "b", "a", "end"])
    with pytest.warns(UserWarning, match=r"'end' is never left.*absorbing"):
        assert MarkovChain.fit(["a", "b", "a", "end", "end"]).recurrent_classes() == [["end"]]


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([], {}, "at least two states"),
        ([[0, np.nan, 1, None, 0]], {}, "two states in a row"),
        ([[0, 1, np.nan, 0]], {}, "State 1 is never left"),
        ([[0, 1, 2, 0]], {"labels": [0, 1]}, "2 is not a state"),
        ([[0, 1, 0]], {"prior": -1}, "prior must"),
        ([[0, 1, 2, 1]], {"reversible": True}, "leave state 0 for good"),
        (np.arange(20_000.0), {}, "bins"),
    ],
)
def test_bad_data_is_explained(sequences, options, message):
    with pytest.raises(ValueError, match=message):
        MarkovChain.fit(sequences, **options)


@pytest.mark.usefixtures("float64")
def test_the_reversible_fit_is_the_likeliest_reversible_matrix():
    counts = np.array([[50, 9, 1], [2, 0, 14], [6, 3, 200]])

    def matrix_of(logs):
        flows = np.exp(logs[[[0, 1, 2], [1, 3, 4], [2, 4, 5]]])
        return flows / flows.sum(1, keepdims=True)

    best = optimize.minimize(lambda logs: -(counts * np.log(matrix_of(logs))).sum(), np.zeros(6))
    chain = with_counts(counts, reversible=True)
    assert chain.is_reversible()
    assert not with_counts(counts).is_reversible()
    np.testing.assert_allclose(chain.matrix, matrix_of(best.x), atol=1e-5)


@pytest.mark.parametrize("reversible", [False, True])
def test_the_posterior_of_a_walk_on_a_line_is_dirichlet(reversible):
    """Every walk on a line is reversible, so there the constraint changes nothing."""
    counts = np.array([[3, 1, 0], [2, 40, 7], [0, 1, 900]])
    draws = np.asarray(with_counts(counts, reversible=reversible).posterior(KEY, 2000))
    assert not draws[:, counts == 0].any()
    for row, column in [(0, 1), (1, 0), (1, 2), (2, 1)]:
        exact = stats.beta(counts[row, column], counts[row].sum() - counts[row, column])
        assert stats.kstest(draws[:, row, column], exact.cdf).pvalue > 1e-4


def test_reversible_draws_satisfy_kolmogorovs_criterion():
    chain = with_counts(np.array([[5, 9, 1], [2, 1, 14], [6, 3, 2]]), reversible=True)
    p = np.asarray(chain.posterior(KEY, 2000))
    np.testing.assert_allclose(
        p[:, 0, 1] * p[:, 1, 2] * p[:, 2, 0], p[:, 0, 2] * p[:, 2, 1] * p[:, 1, 0], rtol=1e-4
    )
