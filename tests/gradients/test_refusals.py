"""Derivatives that reweighting alone would get wrong are right, refused, or not `ok`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jmcmc as jm
from tests.gradients.targets import KEY, ONE, agrees, gamma

SHORT_RUNS = pytest.mark.filterwarnings("ignore::jmcmc.SamplingWarning")


def test_a_table_of_levels_in_the_density():
    def mean(cut):
        def logdensity(x):
            return -(x**2) / 2 + 2 * jnp.searchsorted(cut[None], x)

        return jm.expectation(KEY, lambda x: x, logdensity, 0.0, jm.Metropolis(2.4), draws=2000)

    with pytest.raises(ValueError, match="log-density has a jump"):
        jm.derivative(mean)(0.3 * ONE)


@pytest.mark.slow
def test_a_kink_spoils_only_the_second_derivative():
    def excess(cut):  # Its slope is minus the chance of passing the cut.
        return gamma(ONE, f=lambda x: jax.nn.relu(x - cut))

    agrees(jm.derivative(excess)(2 * ONE), -5 * np.exp(-2), 0.02)
    with pytest.raises(ValueError, match="has a kink"):
        jax.grad(jax.grad(lambda cut: excess(cut).value))(2 * ONE)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.slow
def test_the_pressure_of_a_fluid(shifted):
    particles, temperature, cutoff = 108, 2.0, 2.5
    volume = particles / 0.7 * ONE

    def pairs(x, i, place, volume):
        gaps = x - place
        squares = ((gaps - jnp.round(gaps)) ** 2).sum(-1) * volume ** (2 / 3)
        sixth = jnp.where(jnp.arange(particles) == i, 1, squares) ** -3
        near = (squares < cutoff**2) & (jnp.arange(particles) != i)
        energy = 4 * (sixth * (sixth - 1) - shifted * (cutoff**-12 - cutoff**-6))
        return jnp.where(near, jnp.stack([energy, 24 * sixth * (2 * sixth - 1)]), 0).sum(1)

    def totals(x, volume):  # The energy and the virial.
        return jax.vmap(lambda i: pairs(x, i, x[i], volume))(jnp.arange(particles)).sum(0) / 2

    def move(key, x):
        u = jax.random.uniform(key, (4,))
        i = (u[3] * particles).astype(int)
        place = (x[i] + 0.06 * (u[:3] - 0.5)) % 1
        return i, place, (pairs(x, i, x[i], volume) - pairs(x, i, place, volume))[0] / temperature

    grid = np.indices((5, 5, 5)).reshape(3, -1).T[np.arange(particles) * 125 // particles] / 5
    sweep = jm.Cycle(jm.RatioMetropolis(move), times=particles)
    options = {"warmup": 100, "draws": 250, "thin": 10}
    warm = jm.warmup(KEY, None, grid, sweep, warmup=300)[1].position[0]

    def log_z(volume):
        def logdensity(x):
            return particles * jnp.log(volume) - totals(x, volume)[0] / temperature

        return jm.relative_log_normalizer(KEY, logdensity, warm, sweep, **options)

    if not shifted:
        with pytest.raises(ValueError, match="shifting a potential"):
            jm.derivative(log_z)(volume)
        return
    slope = jm.derivative(log_z)(volume)
    assert slope.ok and not slope.result.ok  # No particle has crossed the box.
    virial = jax.vmap(totals, (0, None))(slope.result.state.position, volume)[:, 1]
    pressures = (particles * temperature + virial / 3) / volume
    error = slope.stderr * temperature * np.sqrt(1000 / len(pressures))
    assert abs(slope.value * temperature - pressures.mean()) < 4 * error


def test_transport_leaves_alone_what_your_own_moves_keep_on_a_circle():
    def turn(key, x):
        return (x + 2 * jax.random.normal(key)) % (2 * np.pi)

    def spin(key, v):
        w = v + jax.random.normal(key, (3,))
        return w / jnp.linalg.norm(w)

    def means(t):
        return jm.expectation(
            KEY,
            lambda p: jnp.stack([jnp.cos(p["angle"]), p["unit"][0], p["free"]]),
            lambda p: t * (jnp.cos(p["angle"]) + p["unit"][0]) - (p["free"] - t) ** 2 / 2,
            {"angle": 1.0, "unit": np.array([0.0, 0, 1]), "free": 0.0},
            jm.Gibbs(
                {
                    "angle": jm.Metropolis(propose=turn),
                    "unit": jm.Metropolis(propose=spin),
                    "free": jm.Metropolis(2.4),
                }
            ),
            draws=5000,
            transport=True,
        )

    mean = special.i1(1) / special.i0(1)
    agrees(jm.derivative(means)(ONE), [1 - mean - mean**2, 1 - np.sinh(1) ** -2, 1], 0.02)


def exchange(key, x):
    return x + jax.random.normal(key) * jnp.array([1.0, -1.0])


def test_a_total_that_enters_through_the_start():
    def first(total, sampler):
        init = total * jnp.array([0.3, 0.7])
        return jm.expectation(KEY, lambda x: x[0], lambda x: -x @ x / 2, init, sampler, draws=4000)

    with pytest.raises(ValueError, match="parameters reach init"):
        jm.derivative(first)(ONE, jm.Metropolis(propose=exchange))
    assert jm.derivative(first)(ONE, jm.Metropolis(1.5)).value == 0


def test_a_box_that_only_the_proposal_knows():
    def mean(length, **options):
        sampler = jm.Metropolis(propose=lambda key, x: (x + jax.random.normal(key)) % length)
        return jm.expectation(KEY, lambda x: x, lambda x: 0.0, 0.5, sampler, **options)

    with pytest.raises(ValueError, match="proposal wraps round"):
        jm.derivative(mean)(2 * ONE)
    declared = jm.derivative(lambda length: mean(length, support=jm.interval(0, length)))
    agrees(declared(2 * ONE), 0.5, 0.02)


def test_an_outcome_that_the_parameter_would_make_possible():
    def mean(share):
        def logdensity(k):
            return jnp.log(jnp.stack([0.3, 0.7 - share, 0.0, share])[k])

        return jm.expectation(KEY, lambda k: k, logdensity, 0, support=jm.integer(0, 3))

    with pytest.raises(ValueError, match="probability 0"):
        jm.derivative(mean)(0 * ONE)
    agrees(jm.derivative(mean)(0.2 * ONE), 2, 0.1)


@pytest.mark.parametrize("event", [lambda x: x > 40, lambda x: jax.nn.relu(x - 40)])
def test_an_event_that_no_draw_has(event):
    with pytest.warns(jm.SamplingWarning, match="event that no draw has"):
        assert not jm.derivative(gamma)(ONE, f=lambda x: (x, event(x))).ok


@SHORT_RUNS
def test_ok_judges_f_and_the_terms_of_its_derivative():
    def mean(tilt, f):  # The difference x[1] - x[0] hardly moves, and each of the two mixes well.
        def logdensity(x):
            return -(x[0] ** 2) / 2 - 5e3 * (x[1] - x[0]) ** 2 + 100 * tilt * (x[1] - x[0])

        def propose(key, x):
            common, apart = jax.random.normal(key, (2,))
            return x + 2.4 * common + jnp.array([0, 3e-4]) * apart

        return jm.expectation(
            KEY, f, logdensity, np.zeros(2), jm.Metropolis(propose=propose), draws=4000
        )

    slow = mean(ONE, lambda x: x[1] - x[0])
    assert slow.result.ok and not slow.ok and "effective sample size" in slow.problems[0]

    def fast(tilt):
        return mean(tilt, lambda x: x[0] + 100 * (tilt - 1) * (x[1] - x[0]))

    assert fast(ONE).ok and not jm.derivative(fast)(ONE).ok


def test_ok_excuses_a_coordinate_that_f_does_not_need():
    def mean(centre):
        def logdensity(x):
            return -((x[0] - centre) ** 2) / 2 - x[1] ** 2 / 2

        sampler = jm.Metropolis(np.array([2.4, 0.01]))
        return jm.expectation(KEY, lambda x: x[0], logdensity, np.zeros(2), sampler, draws=4000)

    slope = jm.derivative(mean)(ONE)
    assert slope.ok and not slope.problems and not slope.result.ok
    agrees(slope, 1, 0.05)


@pytest.mark.slow
def test_diffrax_with_its_default_adjoint():
    diffrax = pytest.importorskip("diffrax")

    def mean(rate):
        def remaining(x):
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, _: -rate * x * y),
                diffrax.Tsit5(),
                *(0.0, 1.0, 0.1, 1.0),
                stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
            ).ys[0]

        return gamma(ONE, f=remaining)  # 1 / (1 + rate)**3

    agrees(jm.derivative(mean)(ONE), -3 / 16, 0.005)


def test_a_reverse_rule_serves_forward_mode_at_each_order():
    @jax.custom_vjp
    def decay(u):
        return jnp.exp(-u)

    decay.defvjp(lambda u: (decay(u), u), lambda u, cotangent: (-cotangent * decay(u),))

    def mean(rate):
        return gamma(ONE, f=lambda x: decay(rate * x))  # 1 / (1 + rate)**3

    agrees(jm.derivative(jm.derivative(mean))(ONE), 12 / 32, 0.01)


def test_a_position_with_a_field_named_result():
    class Position(NamedTuple):
        result: float

    def mean(centre):
        def logdensity(p):
            return -((p.result - centre) ** 2) / 2

        sampler = jm.Metropolis(2.4)
        return jm.expectation(
            KEY, lambda p: p.result, logdensity, Position(0.0), sampler, draws=4000
        )

    agrees(jm.derivative(mean)(ONE), 1, 0.05)
