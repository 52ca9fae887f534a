"""Labels and masks mean what they say, in every argument over states."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats

from jmcmc import MarkovChain

KEY = jax.random.key(0)
NAMES, SHUFFLED = ["sun", "cloud", "rain"], ["rain", "sun", "cloud"]
MATRIX = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5], [0.05, 0.15, 0.8]])
FRAME = pd.DataFrame(MATRIX, NAMES, NAMES)
PLAIN, NAMED, STAYS = MarkovChain(MATRIX), MarkovChain(MATRIX, NAMES), MarkovChain(np.eye(3))
LAW = np.array([0.7, 0.1, 0.2])
TO_LAST = [*np.linalg.solve(np.eye(2) - MATRIX[:2, :2], np.ones(2)), 0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


def shuffled(entries):
    return pd.Series(entries, NAMES)[SHUFFLED]


@pytest.mark.quick
@pytest.mark.parametrize("chain", [PLAIN, NAMED, MarkovChain(sparse.csr_array(MATRIX), [1, 0, 7])])
@pytest.mark.parametrize("form", [list, tuple, np.array, jnp.array])
def test_a_boolean_mask_is_a_set(chain, form):
    assert_close(chain.hitting_times(form([False, False, True])), TO_LAST)
    first = chain.absorption_probabilities(form([True, False, True]))
    assert_close(first, [[1, 0], [2 / 7, 5 / 7], [0, 1]])


def test_a_mask_may_be_traced_or_labelled():
    assert_close(jax.jit(NAMED.hitting_times)(jnp.arange(3) == 2), TO_LAST)
    for mask in (shuffled([False, False, True]), {"rain": True}, FRAME["rain"][::-1] > 0.7):
        assert_close(NAMED.hitting_times(mask), TO_LAST)


def test_the_columns_of_a_set_are_in_the_matrixs_order():
    assert_close(NAMED.absorption_probabilities(set(NAMES)), np.eye(3))
    assert_close(MarkovChain(MATRIX, [9, 5, 1]).absorption_probabilities({1, 5, 9}), np.eye(3))


def test_boolean_labels_are_still_labels():
    chain = MarkovChain([[0.75, 0.25], [1, 0]], [True, False])
    for targets in (False, [False], {False}):
        assert_close(chain.hitting_times(targets), [4, 0])
    assert chain.simulate(KEY, 1, [False, False]).tolist() == [[True], [True]]


@pytest.mark.parametrize("start", [[0.0, 0.0, 1.0], np.eye(3)[2], [False, False, True], {2: 1}])
def test_a_simulation_starts_from_a_law(start):
    assert STAYS.simulate(KEY, 2, start).tolist() == [[2, 2]]


def test_each_chain_draws_its_own_start():
    def starts(law):
        return STAYS.simulate(KEY, 1, law, chains=4000)[:, 0]

    by_label = pd.Series(LAW).sort_values()
    for found in (starts(LAW.tolist()), starts(by_label), jax.jit(starts)(LAW)):
        assert stats.chisquare(np.bincount(found), 4000 * LAW).pvalue > 1e-4
    assert (jax.jit(starts)(2 * LAW) < 0).all()


def test_states_for_each_chain_are_still_states():
    for start in ([2, 0, 1], np.array([0, 0, 1]), [2.0, 0.0, 1.0], pd.Series([2, 2], [7, 9])):
        assert STAYS.simulate(KEY, 1, start)[:, 0].tolist() == list(start)
    assert STAYS.simulate(KEY, 1, [0, 0, 1], chains=3)[:, 0].tolist() == [0, 0, 1]
    levels = MarkovChain(np.eye(3), [0.0, 0.5, 1.0])
    assert levels.simulate(KEY, 1, [0.0, 0.5, 0.5], chains=3)[:, 0].tolist() == [0, 0.5, 0.5]
    assert levels.simulate(KEY, 1, [0.0, 1.0, 0.0], chains=2)[:, 0].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "frame",
    [
        FRAME[SHUFFLED],
        FRAME[SHUFFLED].astype("Float64"),
        FRAME.reset_index(drop=True),
        FRAME[SHUFFLED].stack().to_xarray().sel(level_0=NAMES),
    ],
)
def test_a_frame_is_read_by_label(frame):
    chain = MarkovChain(frame)
    assert chain.labels == NAMES
    assert_close(chain.matrix, MATRIX)


def test_a_frame_from_a_file_has_numbers_in_its_index_and_text_in_its_header():
    text = pd.DataFrame(MATRIX, [3, 1, 2], [3, 1, 2])[[1, 2, 3]].to_csv()
    frame = pd.read_csv(io.StringIO(text), index_col=0)
    chain = MarkovChain(frame)
    assert chain.labels == [3, 1, 2]
    assert_close(chain.distribution(1, frame.loc[1]), MATRIX[1] @ MATRIX)


def test_labels_reorder_a_frame_or_rename_its_states():
    assert_close(MarkovChain(FRAME, SHUFFLED).matrix, FRAME.loc[SHUFFLED, SHUFFLED])
    for frame in (FRAME[SHUFFLED], pd.DataFrame(MATRIX)):
        renamed = MarkovChain(frame, [1, 2, 3])
        assert renamed.labels == [1, 2, 3]
        assert_close(renamed.matrix, MATRIX)


@pytest.mark.parametrize("form", [lambda x: x, pd.Series.to_dict, pd.Series.to_xarray])
@pytest.mark.parametrize(
    "method",
    [
        lambda law: NAMED.distribution(2, law),
        lambda law: MarkovChain(np.eye(3), NAMES).limit(law),
        lambda law: NAMED.distance(1, law),
        lambda law: NAMED.mixing_time(0.01, law),
        lambda law: NAMED.simulate(KEY, 1, law, chains=50) == "sun",
        NAMED.balance_residual,
        NAMED.asymptotic_variance,
        lambda weights: MarkovChain.metropolis_hastings(weights, NAMED).matrix,
        lambda weights: MarkovChain.metropolis_hastings(weights, FRAME[SHUFFLED]).matrix,
        lambda weights: MarkovChain.metropolis_hastings(weights, MATRIX, NAMES).matrix,
    ],
)
def test_a_labelled_vector_is_read_by_label(method, form):
    assert_close(method(form(shuffled(LAW))), method(LAW))


def test_a_law_may_leave_states_out_and_a_series_with_no_labels_goes_by_position():
    seen = pd.Series(["rain", "sun", "rain", "rain"]).value_counts(normalize=True)
    assert_close(NAMED.distribution(0, seen), [0.25, 0, 0.75])
    assert_close(NAMED.distribution(0, pd.Series(LAW)), LAW)


def test_the_constructors_keep_labels():
    sampler = MarkovChain.metropolis_hastings(shuffled(LAW), np.full((3, 3), 1 / 3))
    assert sampler.labels == SHUFFLED
    assert_close(sampler.stationary(), shuffled(LAW))
    reordered = MarkovChain.metropolis_hastings(np.ones(3), NAMED, SHUFFLED)
    expected = MarkovChain.metropolis_hastings(np.ones(3), FRAME.loc[SHUFFLED])
    assert_close(reordered.matrix, expected.matrix)
    gibbs = MarkovChain.gibbs(FRAME[SHUFFLED])
    assert_close(gibbs.stationary()[gibbs.labels.index(("cloud", "rain"))], 0.5 / 3)
    fitted = MarkovChain.fit(NAMES, NAMES, prior=FRAME.loc[NAMES[::-1], SHUFFLED])
    assert_close(fitted.counts, MATRIX + np.eye(3, k=1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PLAIN.hitting_times([True, False]), "each of 3 states"),
        (lambda: PLAIN.hitting_times([False] * 3), "at least one state"),
        (lambda: PLAIN.hitting_times([0, 0, 1]), "states or a mask"),
        (lambda: NAMED.hitting_times(shuffled([0, 0, 1])), "states or a mask"),
        (lambda: PLAIN.hitting_times(PLAIN.labels == 2), "one boolean"),
        (lambda: MarkovChain(np.eye(2), [True, False]).hitting_times([False, True]), "a set"),
        (lambda: jax.jit(PLAIN.absorption_probabilities)(np.ones(3, bool)), "cannot be traced"),
        (lambda: PLAIN.simulate(KEY, 1, [0, 0, 1]), "pass chains=3"),
        (lambda: PLAIN.simulate(KEY, 1, [0.2, 0.2, 0.2]), "must sum to 1"),
        (lambda: PLAIN.simulate(KEY, 1, [True, False, True]), "must sum to 1"),
        (lambda: PLAIN.simulate(KEY, 1, [0.5, 0.5]), "each of 3 states"),
        (lambda: PLAIN.distribution(1, shuffled(LAW)), "read by its labels"),
        (lambda: MarkovChain(MATRIX, [1, 2, 3]).limit(pd.Series(LAW)), "give a plain array"),
        (lambda: NAMED.limit(pd.Series([0.5, 0.5], ["sun", "sun"])), "different states"),
        (lambda: NAMED.asymptotic_variance({"sun": 1, "rain": 2}), "no entry for 'cloud'"),
        (lambda: NAMED.limit(np.ma.masked_less(LAW, 0.15)), "masked"),
        (lambda: MarkovChain(np.ma.masked_less(MATRIX, 0.1)), "masked"),
        (lambda: MarkovChain(FRAME.rename(columns={"sun": "snow"})), "read by its labels"),
        (lambda: MarkovChain(FRAME.reset_index()), "set_index"),
        (lambda: MarkovChain(FRAME, ["sun", "rain", "snow"]), "reorder them"),
        (lambda: MarkovChain([shuffled(LAW)] * 3), "DataFrame"),
        (lambda: MarkovChain(MATRIX, set(NAMES)), "a set has none"),
    ],
)
def test_what_could_be_misread_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
