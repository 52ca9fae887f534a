"""A discrete site of a scan is redrawn whole, and exactly, whether or not it is a Markov chain."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import stats

import jmcmc as jm
from jmcmc.bridges.paths import ForwardBackward
from tests.checks import key

MOVES = jnp.array([[0.6, 0.4, 0], [0, 0.3, 0.7], [0.5, 0, 0.5]])
LEVELS = jnp.array([0.4, 1.5, 1.8, 0.2])


def stages(reverse):
    """The levels are observed outside the scan."""

    def step(stage, _):
        stage = sample("path", dist.Categorical(MOVES[stage]))
        return stage, stage

    _, path = scan(step, 1, None, len(LEVELS), reverse=reverse)
    sample("levels", dist.Normal(path, 1.2), obs=LEVELS)


def side_by_side():
    def step(on, level):
        with numpyro.plate("units", 2):
            on = sample("path", dist.Bernoulli(jnp.array([0.2, 0.6]) + 0.3 * on))
            sample("level", dist.Normal(on, 1.5), obs=level + jnp.arange(2))
        return on, None

    scan(step, jnp.zeros(2, int), LEVELS[:3])


def with_memory():
    def step(total, level):
        total += sample("path", dist.DiscreteUniform(1, 3))
        sample("level", dist.Normal(total / 3, 1.0), obs=level)
        return total, None

    scan(step, 0, LEVELS[:3])


@pytest.mark.parametrize(
    ("model", "is_markov"),
    [
        pytest.param(lambda: stages(False), True, marks=pytest.mark.quick),
        (lambda: stages(True), True),
        (side_by_side, True),
        (with_memory, False),
    ],
)
def test_a_step_leaves_the_exact_law_invariant(model, is_markov):
    logdensity, init, support = jm.from_numpyro(model)
    shape, values = jax.eval_shape(init, key())["path"].shape, support["path"]
    every = itertools.product(range(values.low, values.high + 1), repeat=np.prod(shape))
    every = np.array(list(every), np.int32).reshape(-1, *shape)
    law = np.exp(np.asarray(jax.jit(jax.vmap(logdensity))({"path": every}), float))
    law /= law.sum()
    kernel, count = jm.kernel(logdensity, ForwardBackward(), support), 20_000
    # A Markov chain's path is drawn afresh, so it may start anywhere.
    starts = np.random.default_rng(0).choice(len(law), count, p=law)
    starts = np.full(count, law.argmax()) if is_markov else starts

    step = jax.jit(jax.vmap(lambda key, path: kernel(key, kernel.init({"path": path}))))
    states = step(jax.random.split(key(), count), every[starts])
    digits = np.asarray(states.position["path"]).reshape(count, -1) - values.low
    ends = np.ravel_multi_index(digits.T, [values.count] * digits.shape[1])
    seen = np.bincount(ends, minlength=len(law))
    assert not seen[law == 0].any() and (ends != starts).mean() > 0.3
    assert stats.chisquare(seen[law > 0], count * law[law > 0]).pvalue > 1e-4
    assert (states.info.acceptance.min() > 0.999) == is_markov
