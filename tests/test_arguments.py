"""Bad arguments are refused before anything is compiled, with the cause and the remedy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from tests.checks import assert_trees_equal, key

pytestmark = pytest.mark.quick
KEY = np.zeros(2, np.uint32)
INIT = {"a": 1.0, "b": [0.0, 0.0]}


def logdensity(p):
    return -(p["a"] ** 2) - ((p["b"] - 1) ** 2).sum()


def sample(sampler=None, init=INIT, density=logdensity, key=KEY, **options):
    return jm.sample(key, density, init, sampler, **options)


def with_b(sampler, **options):
    return sample(jm.Gibbs({"a": jm.Metropolis(), "b": sampler}), **options)


def same(key, x):
    return x


REFUSED = {
    "Make one with jax.random.key": lambda: sample(key=0),
    "Expected one JAX key": lambda: sample(key=np.zeros((4, 2), np.uint32)),
    "chains must be from 1": lambda: sample(chains=0),
    "chains must be a whole number": lambda: sample(chains=2.5),
    "draws must be from 1": lambda: sample(draws=0),
    "thin must be from 1": lambda: sample(thin=-1),
    "warmup must be from 0": lambda: sample(warmup=-1),
    "warmup=0 leaves these settings untuned": lambda: sample(warmup=0),
    "engine must be one of": lambda: sample(engine="gpu"),
    "keep must be a function": lambda: sample(keep="a"),
    r"GB.*thin=.*keep=.*store=False": lambda: sample(chains=10**6, draws=10**6),
    r"one number, but returned shape \(2,\)": lambda: sample(density=lambda p: p["b"]),
    "must return one number, but returned None": lambda: sample(density=lambda p: None),
    "logdensity must be a function": lambda: sample(density=3.0),
    "Metropolis needs a logdensity": lambda: sample(jm.Metropolis(), density=None),
    "With no logdensity": lambda: sample(density=None),
    "init must hold real numbers": lambda: sample(init={"a": "1", "b": 0.0}),
    "init must hold at least one": lambda: sample(init={}),
    r"Call it: jm.Metropolis\(\)": lambda: sample(jm.Metropolis),
    "support names 'c'": lambda: sample(support={"c": jm.positive}),
    "The support of 'a' must be": lambda: sample(support={"a": "positive"}),
    "does not broadcast": lambda: sample(support={"b": jm.interval([0, 0, 0], 1)}),
    "A simplex needs": lambda: sample(support={"a": jm.simplex}),
    "a starts as int.*float.*jm.integer": lambda: sample(init={"a": 1, "b": [0.0, 0.0]}),
    "cannot hold": lambda: sample(init=np.int8(0), density=abs, support=jm.integer(0, 299)),
    "low < high": lambda: jm.interval(1, 1),
    "whole numbers as bounds": lambda: jm.integer(0.5),
    "distinct": lambda: jm.discrete([1, 1]),
    "list of values": lambda: jm.discrete(3),
    "scale must be positive and finite, but got 0": lambda: jm.Metropolis(0),
    "scale must be positive and finite, but got -1": lambda: jm.Metropolis(-1.0),
    "scale must be positive and finite, but got nan": lambda: jm.Metropolis(np.nan),
    "shaped like the position": lambda: sample(jm.Metropolis([1.0] * 5)),
    "but got both": lambda: jm.Metropolis(1.0, same),
    "width must be positive": lambda: jm.Slice(0),
    "step_size must be positive": lambda: jm.HMC(-0.1),
    "steps must be from 1": lambda: jm.HMC(0.1, 0),
    "metric must be a covariance or one of": lambda: jm.NUTS(metric="full"),
    "metric is for 2 coordinates": lambda: sample(jm.NUTS(metric=[1.0, 1.0])),
    "acceptance must be between": lambda: jm.HMC(acceptance=80),
    "positive definite": lambda: jm.EllipticalSlice(0, [[1, 2], [2, 1]]),
    "must be symmetric": lambda: jm.EllipticalSlice(0, [[1, 0], [0.5, 1]]),
    "b is discrete": lambda: with_b(jm.HMC(), support={"b": jm.integer(0, 1)}),
    "Enumerate needs a finite support": lambda: with_b(jm.Enumerate()),
    "Enumerate weighs at most": lambda: with_b(jm.Enumerate(), support={"b": jm.integer(0, 10**9)}),
    "b is in no Gibbs block": lambda: sample(jm.Gibbs({"a": jm.Metropolis()})),
    "block for 'c'": lambda: sample(jm.Gibbs({("a", "b", "c"): jm.Metropolis()})),
    "order must be": lambda: jm.Gibbs(jm.Slice(), order="any"),
    r"returned shape \(\) for": lambda: with_b(jm.Conditional(lambda key, p: 0.0)),
    "with the structure": lambda: sample(jm.Conditional(lambda key, p: p["b"])),
    "cannot tell draw which coordinate": lambda: sample(jm.Gibbs(jm.Conditional(same))),
    "named to and given": lambda: with_b(jm.MetropolisHastings(same, lambda x, y: 0.0)),
    "must return a pair": lambda: with_b(jm.RatioMetropolis(same)),
    "at least one sampler": lambda: jm.Cycle(),
    "needs 1 weights": lambda: jm.Mixture(jm.Slice(), weights=[1, 2]),
    "weights must be finite": lambda: jm.Mixture(jm.Slice(), weights=[-1]),
    "jm.warmup": lambda: jm.kernel(logdensity, jm.Gibbs({"a": jm.HMC(0.1, 3), "b": jm.Slice()})),
    r"Use kernel.init": lambda: jm.kernel(logdensity, jm.Slice(1.0))(KEY, INIT),
}


@pytest.mark.parametrize("message", REFUSED)
def test_is_refused_before_compiling(message, compilations):
    jax.random.wrap_key_data(KEY)
    with compilations() as compiled, pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()
    assert not compiled


def test_lists_numpy_and_integers_are_as_good_as_arrays():
    kernel = jm.kernel(logdensity, jm.Metropolis(1))
    clean = kernel(key(), kernel.init({"a": jnp.float32(1), "b": jnp.zeros(2)}))
    for init in (INIT, {"a": 1, "b": [0, 0]}, {"a": np.float64(1), "b": np.zeros(2)}):
        state = kernel(jax.random.PRNGKey(0), kernel.init(init))
        assert_trees_equal(state, clean)
        assert state.position["b"].dtype == np.float32


def test_an_integer_start_follows_what_the_users_proposal_returns():
    def start(propose):
        return jm.kernel(lambda x: -1.0 * x**2, jm.Metropolis(propose=propose)).init(1).position

    assert start(lambda key, x: x + jax.random.normal(key)).dtype == np.float32
    assert start(lambda key, x: x + jax.random.rademacher(key, ())).dtype == np.int32


def test_booleans_may_be_declared_as_integers():
    kernel = jm.kernel(lambda flag: 50.0 * flag, jm.Enumerate(), jm.integer(0, 1))
    assert kernel(key(), kernel.init(False)).position


def test_blocks_name_fields_indices_and_paths_and_may_ask_for_the_whole_position():
    class Position(NamedTuple):
        pair: tuple
        nested: dict

    def from_pair(key, x, position):
        return position.pair[1] + 1

    sampler = jm.Gibbs(
        {
            "pair": jm.Gibbs({0: jm.Slice(1.0), 1: jm.Conditional(lambda key, p: 4.0)}),
            "nested.inner": jm.Metropolis(propose=from_pair),
        }
    )
    kernel = jm.kernel(lambda p: p.nested["inner"] - p.pair[0], sampler, {"pair": (jm.positive,)})
    state = kernel(key(), kernel.init(Position((1.0, 0.0), {"inner": 0.0})))
    assert state.position.pair[0] != 1 and state.position.nested["inner"] == 5
    assert state.info.parts["pair"].parts["1"].accepted
