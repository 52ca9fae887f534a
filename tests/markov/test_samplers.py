"""Each sampler's observed moves against its exact matrix, on a small skewed table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc import MarkovChain
from tests.markov.frequencies import follows

TABLE = np.array([[1.0, 4.0, 0.5], [6.0, 0.7, 2.0]])
WEIGHTS = TABLE.ravel()
HOPS = np.array([0, 0.3, 0.15, 0.1, 0.15, 0.3])
SYMMETRIC = np.array([np.roll(HOPS, state) for state in range(6)])
# It favours moves up, and 0 -> 2 is one-way.
LOPSIDED = np.array([np.roll([0.1, 0.5, 0.2, 0, 0, 0.2], state) for state in range(6)])
GUESS = np.array([0.3, 0.1, 0.05, 0.2, 0.1, 0.25])
FLIP, TURN = np.array([[0.2, 0.8], [0.8, 0.2]]), (1 - np.eye(3)) / 2


def draw_from(weights):
    return lambda key, x: jax.random.categorical(key, jnp.log(jnp.asarray(weights)[x]))


def log_weight(state):
    return jnp.log(jnp.asarray(WEIGHTS)[state])


def ratio_move(key, state):
    proposal = draw_from(SYMMETRIC)(key, state)
    return proposal, log_weight(proposal) - log_weight(state)


def exact(proposal):
    return np.asarray(MarkovChain.metropolis_hastings(WEIGHTS, proposal).matrix, float)


def gibbs(order):
    return np.asarray(MarkovChain.gibbs(TABLE, order).matrix, float)


def metropolis():
    return jm.Metropolis(propose=draw_from(SYMMETRIC))


def hastings(log_q=lambda to, given: jnp.log(jnp.asarray(LOPSIDED)[given, to])):
    return jm.MetropolisHastings(draw_from(LOPSIDED), log_q)


def conditionals():
    return {
        "a": jm.Conditional(lambda key, x: draw_from(TABLE.T)(key, x["b"])),
        "b": jm.Conditional(lambda key, x: draw_from(TABLE)(key, x["a"])),
    }


def walks():
    return {
        "a": jm.Metropolis(propose=draw_from(FLIP)),
        "b": jm.Metropolis(propose=draw_from(TURN)),
    }


def observe(sampler, in_blocks):
    """Counts of moves in short runs from every state, so that a stale cached density would show."""
    if in_blocks:
        support = {"a": jm.discrete([0, 1]), "b": jm.integer(0, 2)}
        pack, unpack = (lambda i: {"a": i // 3, "b": i % 3}), (lambda x: 3 * x["a"] + x["b"])
    else:
        support, pack, unpack = jm.integer(0, 5), (lambda i: i), (lambda x: x)
    kernel = jm.kernel(lambda x: log_weight(unpack(x)), sampler, support=support)

    def run(keys, first):
        def step(state, key):
            following = kernel(key, state)
            return following, 6 * unpack(state.position) + unpack(following.position)

        return jax.lax.scan(step, kernel.init(pack(first)), keys)[1]

    keys = jax.random.split(jax.random.key(0), (6000, 10))
    moves = jax.jit(jax.vmap(run))(keys, np.arange(6000, dtype=np.int32) % 6)
    return np.bincount(np.ravel(moves), minlength=36).reshape(6, 6)


def within_gibbs():
    return exact(np.kron(FLIP, np.eye(3))), exact(np.kron(np.eye(2), TURN))


def enumerations():
    return dict.fromkeys("ab", jm.Enumerate())


# name: (sampler, whether the position is in blocks, its matrix, whether that is reversible)
CASES = {
    "Metropolis": (metropolis, False, lambda: exact(SYMMETRIC), True),
    "MetropolisHastings": (hastings, False, lambda: exact(LOPSIDED), True),
    "Independence": (
        lambda: jm.Independence(
            lambda key: draw_from([GUESS])(key, 0), lambda x: jnp.log(jnp.asarray(GUESS)[x])
        ),
        False,
        lambda: exact([GUESS] * 6),
        True,
    ),
    "RatioMetropolis": (
        lambda: jm.RatioMetropolis(ratio_move),
        False,
        lambda: exact(SYMMETRIC),
        True,
    ),
    "Enumerate": (jm.Enumerate, True, lambda: gibbs("systematic"), False),
    "Conditional": (lambda: jm.Gibbs(conditionals()), True, lambda: gibbs("systematic"), False),
    "Gibbs, random": (
        lambda: jm.Gibbs(enumerations(), "random"),
        True,
        lambda: gibbs("random"),
        True,
    ),
    "Gibbs, by coordinate": (
        lambda: jm.Gibbs(jm.Enumerate(), "random"),
        True,
        lambda: gibbs("random"),
        True,
    ),
    "Metropolis within Gibbs": (
        lambda: jm.Gibbs(walks()),
        True,
        lambda: np.matmul(*within_gibbs()),
        False,
    ),
    "Cycle": (
        lambda: jm.Cycle(metropolis(), hastings()),
        False,
        lambda: exact(SYMMETRIC) @ exact(LOPSIDED),
        False,
    ),
    "Mixture": (
        lambda: jm.Mixture(metropolis(), hastings(), weights=[1, 3]),
        False,
        lambda: (exact(SYMMETRIC) + 3 * exact(LOPSIDED)) / 4,
        True,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_sampler_moves_by_its_exact_matrix(name):
    sampler, in_blocks, matrix, reversible = CASES[name]
    chain = MarkovChain(matrix())
    np.testing.assert_allclose(chain.stationary(), WEIGHTS / WEIGHTS.sum(), rtol=1e-5)
    assert chain.is_reversible() == reversible
    counts = observe(sampler(), in_blocks)
    assert follows(counts, chain.matrix)
    # The test can tell a chain from its time reversal, which has the same stationary law.
    assert follows(counts, chain.reversed().matrix) == reversible


def test_a_missing_hastings_correction_is_caught():
    assert not follows(observe(hastings(lambda to, given: 0.0), False), exact(LOPSIDED))
