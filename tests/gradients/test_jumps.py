"""A jump that moves with the parameters is refused, and one that stands still is not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core
from jax.interpreters import batching, mlir
from jax.scipy import stats

import jmcmc as jm
from jmcmc.core.target import bind_target
from jmcmc.gradients import boundaries, jumps
from jmcmc.gradients.branches import PARAMETERS, POSITION, can_move_step
from jmcmc.gradients.lines import Integrand, Lines
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import stage
from tests.gradients.targets import KEY, ONE, agrees, gamma


def truncated(rate, high, **options):
    def logdensity(x):
        return stats.uniform.logpdf(x, 0, high) - rate * x

    return jm.expectation(
        KEY, lambda x: x, logdensity, 0.5, jm.Metropolis(1.0), draws=5000, **options
    )


@pytest.mark.quick
def test_a_hidden_bound():
    with pytest.raises(ValueError, match=r"hidden bound.*support="):
        jax.grad(lambda high: truncated(ONE, high).value)(2 * ONE)
    # The slope in the rate is minus the variance, which the bound does not spoil.
    agrees(jm.derivative(truncated)(ONE, 2 * ONE), 1 / np.sinh(1) ** 2 - 1, 0.01)


def test_under_jit_only_the_guilty_parameter_gets_nan():
    warm = truncated(ONE, 2 * ONE)

    def mean(rate, high):
        def logdensity(x):
            return stats.uniform.logpdf(x, 0, high) - rate * x

        estimate = jm.expectation(KEY, lambda x: x, logdensity, warm, draws=5000)
        return estimate.value, estimate

    (by_rate, by_high), estimate = jax.jit(jax.grad(mean, (0, 1), has_aux=True))(ONE, 2 * ONE)
    assert by_rate < 0 and np.isnan(by_high) and np.isfinite(estimate.value)
    assert not estimate.ok and "hidden bound" in estimate.problems[0]


def test_a_step_in_f():
    with pytest.raises(ValueError, match="f has a step"):
        jax.grad(lambda cut: gamma(ONE, f=lambda x: jnp.where(x > cut, x, 0)).value)(3 * ONE)


def test_a_finite_jump_in_the_density():
    def mean(cut, rise):
        def logdensity(x):
            return jnp.where(x > cut, rise, 0) - x**2 / 2

        return jm.expectation(KEY, lambda x: x, logdensity, 0.0, jm.Metropolis(2.4), draws=5000)

    with pytest.raises(ValueError, match="log-density has a jump"):
        jax.grad(lambda cut: mean(cut, ONE).value)(0 * ONE)
    # Its height may change. The mean is sqrt(2 / π) tanh(rise / 2).
    slope = jm.derivative(lambda rise: mean(0 * ONE, rise))(ONE)
    agrees(slope, (2 * np.pi) ** -0.5 / np.cosh(0.5) ** 2, 0.02)


CUBE = np.random.default_rng(0).random((1000, 20), np.float32)


def search(find, theta, logdensity, f=None, support=jm.real, transport=False, alone=False):
    """Whether `find` objects, given uniform draws on the unit cube."""

    @jax.jit
    def objects(theta, draws):
        bounds = support(theta) if callable(support) else support
        target = bind_target(lambda x: logdensity(x, theta), bounds, draws[0])
        model = Integrand(target, f and stage(lambda x: f(x, theta), draws[0]))
        leaves = jax.tree.leaves(model)
        varied = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
        if alone:  # Under jit a solver's own constants are traced too, and are no parameters.
            varied = [n for n in varied if leaves[n] is theta]
            assert varied
        return find(model, Lines.among(target, draws), varied, transport).any()

    return objects(theta * ONE, CUBE)


def below(margin, outside=-np.inf):
    return jnp.where(margin > 0, 0, outside).sum()


@pytest.mark.parametrize(
    ("theta", "logdensity", "options", "moves"),
    [
        (0, lambda x, t: below(x[7] - t, -1e10), {}, True),
        (1, lambda x, t: 0.5 * jnp.log(t - x[0]), {}, True),
        (1e-4, lambda x, t: below(x[0] / t) + jnp.log(t), {}, False),
        (1, lambda x, t: below(x[0]) + t, {"transport": True}, True),
        (
            1,
            lambda x, t: -0.9 * jnp.log(t - x).sum(),
            {"support": lambda t: jm.interval(0, t)},
            False,
        ),
    ],
)
def test_walls(theta, logdensity, options, moves):
    assert search(boundaries.moving_bounds, theta, logdensity, **options) == moves


def bowl(x):
    """As steep as a density whose draws have this spread, and no parabola."""
    return -jnp.cosh(4 * (x - 0.4)).sum()


@pytest.mark.parametrize(
    ("logdensity", "options", "moves"),
    [
        (lambda x, t: bowl(x) + 0.2 * (x[7] > 0.7 * t) + below(x[0]), {}, True),
        (lambda x, t: bowl(x) + (x[7] > 0.7), {"support": lambda t: jm.interval(0, t)}, True),
        (lambda x, t: bowl(x) + t * (x[7] > 0.7), {"transport": True}, True),
        (lambda x, t: bowl(x) + t * (x[7] > 0.7) + jax.nn.leaky_relu(9 * x - t).sum(), {}, False),
        (lambda x, t: 1e6 + bowl(x) + jax.nn.elu(x - t).sum(), {"transport": True}, False),
    ],
)
def test_discontinuities(logdensity, options, moves):
    assert search(jumps.density_jumps, 1, logdensity, **options) == moves


@pytest.mark.parametrize(
    ("function", "can"),
    [
        (lambda x, t: stats.gamma.logpdf(x, 2, scale=t), False),
        (lambda x, t: stats.gamma.logpdf(x, 2, loc=t), True),
        (lambda x, t: jax.checkpoint(lambda x, t: t * (x > 0) * (t > 0))(x, t), False),
        (lambda x, t: jax.lax.fori_loop(0, 2, lambda i, y: y * t * jnp.ones(2)[i], x), False),
        (lambda x, t: jax.lax.fori_loop(0, 2, lambda i, y: jnp.floor(y) + t, x), True),
        (lambda x, t: jnp.arange(3.0)[(x * t).astype(int)], True),
    ],
)
def test_only_a_step_in_both_the_position_and_the_parameters_is_searched_for(function, can):
    assert can_move_step(function, (ONE, ONE), [POSITION, PARAMETERS]) == can


@pytest.mark.parametrize(
    ("f", "options", "moves"),
    [
        (lambda x, t: jnp.where(x[0] > 0.3, t - 1.02, 0), {}, False),
        (lambda x, t: jax.nn.leaky_relu(2 * x - t), {}, False),
        (lambda x, t: 20 * x[1] ** 2 + (x[0] > 0.3 * t), {}, True),
        (lambda x, t: 1.0 * (x[0] > 0.3), {"support": lambda t: jm.interval(0, t)}, True),
    ],
)
def test_steps(f, options, moves):
    assert search(jumps.f_jumps, 1, lambda x, t: 0.0, f, **options) == moves


unknown = core.Primitive("an_operation_that_jmcmc_has_never_seen")
unknown.def_abstract_eval(lambda x, function: x)
mlir.register_lowering(unknown, mlir.lower_fun(lambda x, function: function(x), False))
batching.defvectorized(unknown)


@jax.custom_jvp
def hard(u):
    return 1.0 * (u > 0)


hard.defjvp(lambda primals, tangents: (hard(*primals), 0 * tangents[0]))
TABLE = np.linspace(-3, 3, 6001, dtype=np.float32)
HIDDEN = {
    "searchsorted": lambda x, t: 2.0 * jnp.searchsorted(0.3 * t[None], x[0]),
    "digitize": lambda x, t: 1.0 * jnp.digitize(x[0], 0.3 * t[None]),
    "round": lambda x, t: jnp.round(100 * t * x[0]) / 100,
    "steps below rounding": lambda x, t: jnp.round(1e7 * t * x[0]) / 1e7,
    "steps near rounding": lambda x, t: jnp.floor(3e5 * t * x[0]) / 3e5,
    "table": lambda x, t: jnp.asarray(TABLE**2)[((x[0] - t + 3) * 1000).astype(int)],
    "beside a slope": lambda x, t: 100 * x[0] - (x[0] > t / 2),
    "tiny": lambda x, t: bowl(x) + 1e-3 * (x[3] > t / 2),
    "slow": lambda x, t: 1.0 * (x[3] > 0.5 + 1e-4 * t),
    "narrow": lambda x, t: 1.0 * (abs(x[3] - t / 2) < 0.01),
    "among kinks": lambda x, t: jax.nn.leaky_relu(2 * x - t).sum() + 0.01 * (x[3] > t / 3),
    "among fixed steps": lambda x, t: jnp.floor(50 * x).sum() + 0.1 * (x[3] > t / 3),
    "equality": lambda x, t: 1.0 * (jax.nn.relu(x[0] - t / 2) == 0),
    "nan": lambda x, t: jnp.nan_to_num(1 + jnp.sqrt(x[0] - t / 2)),
    "remainder": lambda x, t: (3 * x[0]) % t,
    "angle": lambda x, t: jnp.arctan2(x[0] - t / 2, -1.0),
    "sorted by": lambda x, t: jax.lax.sort_key_val(jnp.stack([x[0], t / 2]), x[1:3])[1][0],
    "cond": lambda x, t: jax.lax.cond(x[0] > t / 2, lambda: x[1] + 0.01, lambda: x[1]),
    "unknown step": lambda x, t: unknown.bind(x[0] - t / 2, function=jnp.sign),
    "unknown": lambda x, t: unknown.bind(100 * t * x[0], function=jnp.floor) / 100,
}
CONTINUOUS = {
    "product with a step": lambda x, t: ((x - t / 2) * (x > t / 2)).sum(),
    "two sides": lambda x, t: ((x < t / 2) * x + (x >= t / 2) * t / 2).sum(),
    "huber": lambda x, t: 1e4 + optax.huber_loss(3 * x, t).sum() - 1e4,
    "interp": lambda x, t: jnp.interp(x[0] - t, TABLE[::100], np.cos(TABLE[::100])),
    "root": lambda x, t: jnp.where(x[0] > t / 2, jnp.sqrt(x[0] - t / 2), 0),
    "nearest image": lambda x, t: ((3 * x - t * jnp.round(3 * x / t)) ** 2).sum(),
    "periodic": lambda x, t: jnp.cos(2 * np.pi * (3 * x % t) / t).sum(),
    "median": lambda x, t: jnp.median(x * t) + (x - t)[jnp.argmax(x - t)],
    "mixed kinks": lambda x, t: jax.nn.leaky_relu(jnp.outer(TABLE[::60], x) - t).sum(1) @ SIGNS,
    "logcdf": lambda x, t: stats.norm.logcdf(30 * (x - t / 2)).sum(),
    "determinant": lambda x, t: jnp.linalg.det(x[:16].reshape(4, 4) - t / 2),
    "a step that stands still": lambda x, t: t * ((x[0] - 0.3) / t > 0),
    "smooth unknown": lambda x, t: unknown.bind(9 * x * t, function=jnp.sin).sum(),
}
SIGNS = np.sign(np.cos(np.arange(101.0)))
KINKS = {
    "relu": lambda x, t: jax.nn.relu(x[0] - t / 2),
    "max": lambda x, t: jnp.max(x[:2] - jnp.stack([t / 2, 0.3])),
    "laplace": lambda x, t: stats.laplace.logpdf(x, t / 2).sum(),
}
SMOOTH = {
    "fixed kink": lambda x, t: t**2 * abs(x[0] - 0.5),
    "softplus": lambda x, t: jax.nn.softplus(9 * (x[0] - t / 2)) + jax.nn.logsumexp(t * x),
    "kink in the slope": lambda x, t: jax.nn.relu(x[0] - t / 2) ** 2,
    "elu": lambda x, t: jax.nn.elu(3 * x - t).sum(),
}
CASES = HIDDEN | CONTINUOUS, KINKS | SMOOTH


@functools.cache
def searcher(order):
    """One compiled search for many functions, which `CASES[order]` lists."""

    def f(number, t, x):
        values = jnp.stack([case(x, t) for case in CASES[order].values()])
        return jnp.where(jnp.arange(len(values)) == number, values, 0).sum()

    @jax.jit
    def objects(number, t, draws):
        target = bind_target(lambda x: 0.0, jm.real, draws[0])
        model = Integrand(target, stage(functools.partial(f, number, t), draws[0]))
        varied = [n for n, leaf in enumerate(jax.tree.leaves(model)) if leaf is t]
        return jumps.f_jumps(model, Lines.among(target, draws), varied, False, order).any()

    return lambda name: objects(list(CASES[order]).index(name), ONE, CUBE)


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.slow
def test_no_step_is_too_small_or_too_strange(name):
    assert searcher(0)(name)


@pytest.mark.parametrize("name", CONTINUOUS)
def test_branches_that_meet_are_no_step(name):
    assert not searcher(0)(name)


@pytest.mark.parametrize("name", KINKS | SMOOTH)
def test_kinks(name):
    assert searcher(1)(name) == (name in KINKS)


def test_a_kink_in_the_slope_spoils_the_third_derivative():
    third = functools.partial(jumps.f_jumps, order=2)
    assert search(third, 1, lambda x, t: 0.0, SMOOTH["kink in the slope"])


@pytest.mark.parametrize(("slope", "step"), [(100, 0.4), (0, 0.005)])
def test_steps_in_a_while_loop_are_no_solvers_error(slope, step):
    def f(x, t):
        return slope * x[0] + jax.lax.while_loop(lambda y: y < x[0] / t, lambda y: y + step, 0.0)

    assert search(jumps.f_jumps, 1, lambda x, t: 0.0, f)


@pytest.mark.slow
def test_an_adaptive_solver_is_no_step():
    diffrax = pytest.importorskip("diffrax")
    times = jnp.arange(1.0, 11.0)
    log_counts = jnp.log(jnp.array([2.2, 4.4, 9.4, 15.6, 22.1, 31.4, 39.8, 41.4, 36.2, 34.8]))

    def logdensity(x, t):
        rate, capacity = 0.82 + 0.06 * x[0], 35 + 6 * x[1]
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda _, y, __: t * rate * (1 - jnp.exp(y) / capacity)),
            *(diffrax.Tsit5(), 0.0, 10.0, 0.5, 0.0),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=3e-4, atol=3e-4),
            max_steps=64,
            throw=False,
        )
        return stats.norm.logpdf(log_counts, solution.ys, 0.1).sum()

    assert not search(jumps.density_jumps, 1, logdensity, alone=True)


def test_a_smooth_callback_is_no_step():
    def f(x, t):
        return jax.pure_callback(np.sin, x[0], 9 * x[0] * t, vmap_method="expand_dims")

    assert not search(jumps.f_jumps, 1, lambda x, t: 0.0, f)


@pytest.mark.quick
def test_a_step_inside_a_scan_a_checkpoint_and_a_custom_rule():
    def f(x, t):
        step = jax.checkpoint(lambda total, entry: (total + hard(entry - t / 2), None))
        return jax.lax.scan(step, 0.0, x[:3])[0]

    with stable_scan():
        assert search(jumps.f_jumps, 1, lambda x, t: 0.0, f)
