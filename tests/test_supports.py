import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.scipy import stats

import jmcmc as jm
from tests.checks import assert_mean, assert_moments, key

# A support, a leaf's shape, and the entries that the user's density is over.
CONTINUOUS = {
    "real": (jm.real, (3,), jnp.ravel),
    "positive": (jm.positive, (2, 2), jnp.ravel),
    "interval": (jm.interval([-1, 0, 2], 5), (3,), jnp.ravel),
    "above": (jm.interval(2, np.inf), (2,), jnp.ravel),
    "below": (jm.interval(-np.inf, -1), (2,), jnp.ravel),
    "simplex": (jm.simplex, (2, 4), lambda x: x[:, :-1].ravel()),
    "ordered": (jm.ordered, (4,), jnp.ravel),
    "correlation": (jm.correlation_cholesky, (4, 4), lambda x: x[np.tril_indices(4, -1)]),
}


@functools.cache
def round_trip(name):
    support, _, free = CONTINUOUS[name]

    @jax.jit
    def go(z):
        x, log_jacobian = support.constrain(z)
        jacobian = jax.jacrev(lambda z: free(support.constrain(z)[0]))(z).reshape(z.size, z.size)
        return support.contains(x), support.unconstrain(x), log_jacobian, jacobian

    return go


@pytest.mark.parametrize("name", CONTINUOUS)
@settings(max_examples=20)
@given(data=st.data())
def test_the_map_is_onto_the_support_invertible_and_has_its_jacobian(name, data):
    support, shape, _ = CONTINUOUS[name]
    z = data.draw(
        arrays(np.float32, support.free_shape(shape), elements=st.floats(-3, 3, width=32))
    )
    inside, back, log_jacobian, jacobian = round_trip(name)(z)
    assert inside
    np.testing.assert_allclose(back, z, atol=2e-3)
    expected = np.linalg.slogdet(np.asarray(jacobian, float))[1]
    np.testing.assert_allclose(log_jacobian, expected, atol=2e-3)


@pytest.mark.parametrize(
    "support, value",
    [
        (jm.real, np.nan),
        (jm.positive, 0.0),
        (jm.interval(0, 1), 1.0),
        (jm.simplex, [0.5, 0.6]),
        (jm.ordered, [1.0, 1.0]),
        (jm.correlation_cholesky, [[1.0, 0.0], [0.5, 0.5]]),
        (jm.discrete([1, 3]), 2),
        (jm.integer(0, 3), 4),
        (jm.integer(0), 0.5),
    ],
)
def test_a_start_off_the_support_is_an_error_that_names_the_leaf(support, value):
    kernel = jm.kernel(lambda p: 0.0, jm.Metropolis(1.0), {"leaf": support})
    with pytest.raises(ValueError, match="off the support of leaf"):
        kernel.init({"leaf": value})


@pytest.mark.parametrize("value", [[0, 0, 2], [0, 1, 3], [0, 1, -1], [[0, 1], [1, 1]]])
def test_a_start_that_is_no_permutation_is_an_error(value):
    with pytest.raises(ValueError, match="off the support of x"):
        jm.kernel(lambda x: 0.0, jm.Permute(), jm.permutation).init(value)


@pytest.mark.parametrize(
    "sampler, support, value, message",
    [
        (jm.Metropolis(1.0), jm.permutation, [0, 1], "Use jm.Permute"),
        (jm.Enumerate(), jm.permutation, [0, 1], "Use jm.Permute"),
        (jm.Gibbs(jm.Metropolis(1.0)), jm.permutation, [0, 1], "Use jm.Permute"),
        (jm.Permute(), jm.integer(0, 1), [0, 1], "not jm.permutation"),
        (jm.Permute(), jm.permutation, [0.0, 1.0], "vector of integers"),
        (jm.Permute(), jm.permutation, np.zeros(300, np.uint8), "cannot hold 299"),
    ],
)
def test_permutations_go_with_their_own_sampler(sampler, support, value, message):
    with pytest.raises(ValueError, match=message):
        jm.kernel(lambda x: 0.0, sampler, support).init(value)


def test_permutations_of_every_size_beside_a_continuous_leaf():
    def logdensity(p):
        fixed = (p["rows"] == jnp.arange(3)).sum(1) @ jnp.array([0.7, -0.4])
        return fixed + stats.norm.logpdf(p["x"], p["pair"][0])

    init = {"x": 0.0, "one": [0], "pair": [0, 1], "rows": np.array([[0, 1, 2]] * 2, np.uint8)}
    support = dict.fromkeys(["one", "pair", "rows"], jm.permutation)
    draws = jm.sample(key(), logdensity, init, support=support, draws=4000).draws
    assert (np.sort(draws["rows"]) == np.arange(3)).all() and draws["rows"].dtype == np.uint8
    # Of the six orders, one fixes three entries, three fix one, and two fix none.
    odds = np.exp([0.7, -0.4])
    expected = (3 * odds**3 + 3 * odds) / (odds**3 + 3 * odds + 2)
    assert_mean((draws["rows"] == np.arange(3)).sum(-1), expected, 0.06)
    assert_mean(draws["x"], 0.5, 0.1)


@pytest.mark.slow
def test_every_support_in_one_posterior():
    def logdensity(p):
        return (
            stats.gamma.logpdf(p["positive"], 3)
            + stats.beta.logpdf((p["interval"] - 1) / 2, 2, 5)
            + (jnp.arange(3) * jnp.log(p["simplex"])).sum()
            + stats.norm.logpdf(p["ordered"], 1).sum()
            + (jnp.arange(3.0)[::-1] + 2) @ jnp.log(jnp.diagonal(p["factor"]))  # LKJ with shape 2
            + p["discrete"]
            + stats.poisson.logpmf(p["count"], 7.0)
            + p["flags"] @ jnp.array([0.0, 1.0])
        )

    init = {
        "positive": 1,
        "interval": 2,
        "simplex": [0.2, 0.3, 0.5],
        "ordered": np.arange(2),
        "factor": np.eye(3),
        "discrete": 0,
        "count": 0,
        "flags": [False, False],
    }
    support = {
        "positive": jm.positive,
        "interval": jm.interval(1, 3),
        "simplex": jm.simplex,
        "ordered": jm.ordered,
        "factor": jm.correlation_cholesky,
        "discrete": jm.discrete([0, 0.5, -1]),
        "count": jm.integer(0),
    }
    draws = jm.sample(key(), logdensity, init, support=support, draws=5000).draws
    values = np.array([0, 0.5, -1])
    assert_moments(draws["positive"], 3, 3**0.5)
    assert_mean(draws["interval"], 1 + 2 * 2 / 7, 0.05)
    assert_mean(draws["simplex"], np.arange(1, 4) / 6, 0.02)
    assert_mean(draws["ordered"], 1 + np.array([-1, 1]) / np.pi**0.5, 0.1)
    correlations = np.einsum("cdij,cdkj->cdik", draws["factor"], draws["factor"])
    assert_moments(correlations[..., [1, 2, 2], [0, 0, 1]], 0, 6**-0.5)
    assert_mean(draws["discrete"], values @ np.exp(values) / np.exp(values).sum(), 0.05)
    assert_moments(draws["count"], 7, 7**0.5)
    assert_mean(draws["flags"], [0.5, 1 / (1 + np.exp(-1))], 0.03)
    assert (draws["count"].dtype, draws["flags"].dtype) == (np.int32, bool)
