"""`RatioMetropolis` with a tuned step and local changes, and the Lennard-Jones example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from examples import lennard_jones

KEY = jax.random.key(0)


def gamma_move(unit):
    """Moves one of three independent Gamma(3) variables, of scale `unit`."""

    def move(key, x, scale):
        u = jax.random.uniform(key, (2,))
        i = (3 * u[0]).astype(int)
        new = x[i] + scale * (2 * u[1] - 1)
        return i, new, 2 * jnp.log(abs(new) / x[i]) - (new - x[i]) / unit

    return move


def test_the_step_is_tuned_in_any_units_up_to_its_limit():
    def run(unit, limit):
        tuned = jm.RatioMetropolis(gamma_move(jnp.float32(unit)), max_scale=limit, acceptance=0.5)
        start = np.full(3, unit, np.float32)
        result = jm.sample(KEY, None, start, tuned, support=jm.positive, thin=60)
        assert (abs(result.mean - 3 * unit) < 4 * result.mcse).all()
        return result

    for unit in (1e-4, 1e4):
        assert run(unit, np.inf).acceptance[""].mean() == pytest.approx(0.5, abs=0.04)
    assert run(1, 2.5).kernel.sampler.scale == pytest.approx(2.5, rel=0.1)


@pytest.mark.quick
def test_a_local_change_is_the_whole_move_with_bounds_for_each_entry():
    def whole(key, x, scale):
        i, new, log_ratio = gamma_move(1)(key, x, scale)
        return x.at[i].set(new), log_ratio

    def walk(move):
        support = jm.interval(0, np.array([1.0, 2, 9]))
        kernel = jm.kernel(None, jm.RatioMetropolis(move, scale=1.5), support)

        def step(state, key):
            return kernel(key, state), state.position

        return jax.lax.scan(step, kernel.init([0.5] * 3), jax.random.split(KEY, 300))[1]

    local = walk(gamma_move(1))
    np.testing.assert_array_equal(local, walk(whole))
    assert local[:, 0].max() < 1 and local[:, 2].max() > 2


def start(move, position=(1.0, 1.0)):
    return jm.kernel(None, jm.RatioMetropolis(move)).init(np.array(position))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jm.RatioMetropolis(gamma_move(1)), "max_scale= to have it tuned"),
        (lambda: jm.RatioMetropolis(lambda key, x: (x, 0), max_scale=1), "named scale"),
        (lambda: jm.RatioMetropolis(gamma_move(1), 1, max_scale=2), "not both"),
        (lambda: jm.RatioMetropolis(gamma_move(1), max_scale=0), "positive"),
        (lambda: jm.RatioMetropolis(gamma_move(1), max_scale=1, acceptance=40), "between 0 and 1"),
        (lambda: jm.kernel(None, jm.RatioMetropolis(gamma_move(1), max_scale=1)), "left out"),
        (lambda: start(lambda key, x: x), "must return a pair"),
        (lambda: start(lambda key, x: (0.5, 1.0, 0.0)), "index of integers"),
        (lambda: start(lambda key, x: (0, x, 0.0)), r"returned shape \(2,\)"),
    ],
)
def test_bad_moves_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")
@pytest.mark.parametrize(
    ("temperature", "density", "energy", "pressure"),
    [(0.85, 0.776, -5.5121, 0.007), (0.9, 0.82, -5.7456, 0.824)],
)
@pytest.mark.slow
def test_the_fluid_has_nist_s_energy_and_pressure(temperature, density, energy, pressure):
    """These runs are too short to be `ok`, but their errors still resolve the tail corrections."""
    fluid = lennard_jones.Fluid(temperature, density)
    result = lennard_jones.simulate(KEY, fluid, replicas=4, warmup=1000, draws=300)
    assert abs(result.mean["energy"] - energy) < 4 * result.mcse["energy"] < 0.015
    assert abs(result.mean["pressure"] - pressure) < 4 * result.mcse["pressure"] < 0.08
    (acceptance,) = result.acceptance.values()
    assert acceptance.mean() == pytest.approx(0.35, abs=0.02)
