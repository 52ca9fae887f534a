"""What a derivative costs, and a training step beside the same estimator written on BlackJAX.

python -m benchmarks.gradients [overhead] [training] [variance] [coverage]
"""

import functools
import itertools
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc as jm
from benchmarks.tables import number, table

KEY = jax.random.key(0)
CHAINS, DRAWS, LEAPS = 64, 32, 8


class Problem(NamedTuple):
    """The loss is the sum of squares of the mean position, under `logdensity(parameters, x)`."""

    logdensity: Callable[[Any, jax.Array], jax.Array]
    parameters: Any
    start: jax.Array
    support: Any = None


def logistic(rows: int = 200, columns: int = 10) -> Problem:
    random = np.random.default_rng(0)
    inputs = random.normal(size=(rows, columns))
    chances = 1 / (1 + np.exp(-inputs @ random.normal(size=columns)))
    signed = jnp.asarray(inputs * np.where(random.random(rows) < chances, 1, -1)[:, None])

    def logdensity(log_scale: jax.Array, x: jax.Array) -> jax.Array:
        return jax.nn.log_sigmoid(signed @ x).sum() - ((x / jnp.exp(log_scale)) ** 2).sum() / 2

    return Problem(logdensity, jnp.float32(0), jnp.zeros(columns))


def network(width: int = 32) -> Problem:
    random = np.random.default_rng(0)
    shapes = {"first": (width, 2), "bias": (width,), "second": (width, width), "last": (width,)}
    weights = {k: jnp.asarray(random.normal(size=s) / s[-1] ** 0.5) for k, s in shapes.items()}

    def logdensity(w: Any, x: jax.Array) -> jax.Array:
        return w["last"] @ jnp.tanh(w["second"] @ jnp.tanh(w["first"] @ x + w["bias"])) - x @ x / 2

    return Problem(logdensity, weights, jnp.zeros(2))


def quartic(sites: int = 16) -> Problem:
    def logdensity(field: jax.Array, x: jax.Array) -> jax.Array:
        return (field * x - x**4 / 4 - (x - jnp.roll(x, 1)) ** 2 / 2).sum()

    return Problem(logdensity, jnp.full(sites, 0.3, np.float32), jnp.zeros(sites))


def ising(side: int = 4) -> Problem:
    def logdensity(beta: jax.Array, s: jax.Array) -> jax.Array:
        return beta * (s * (jnp.roll(s, 1, 0) + jnp.roll(s, 1, 1))).sum()

    return Problem(logdensity, jnp.float32(0.4), jnp.ones((side, side)), jm.discrete([-1.0, 1.0]))


def estimate(problem: Problem, parameters: Any, key: Any, init: Any, *sampler: Any, **options: Any):
    logdensity = functools.partial(problem.logdensity, parameters)
    chains = None if isinstance(init, jm.Estimate) else CHAINS
    options = {"support": problem.support, "chains": chains, "draws": DRAWS, **options}
    return jm.expectation(key, lambda x: x, logdensity, init, *sampler, **options)


def loss(problem: Problem, parameters: Any, *arguments: Any, **options: Any) -> Any:
    mean = estimate(problem, parameters, *arguments, **options)
    return (mean.value**2).sum(), mean


def seconds(*calls: Callable[[], Any], repeats: int = 15) -> list[float]:
    """The least time of each call, taking turns, after one round that compiles."""

    def once(call: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - began

    return list(np.min([list(map(once, calls)) for _ in range(1 + repeats)][1:], 0))


def overhead() -> None:
    """Value and gradient against the value alone, on chains that are already warm."""
    lines = []
    for make, sampler in [(logistic, None), (network, None), (ising, None), (logistic, jm.MALA())]:
        problem = make()
        warm = estimate(problem, problem.parameters, KEY, problem.start, sampler)
        warm = jax.device_put(warm)
        value = functools.partial(loss, problem)
        programs = jax.jit(value), jax.jit(jax.value_and_grad(value, has_aux=True))
        alone, both = seconds(
            *(functools.partial(program, problem.parameters, KEY, warm) for program in programs)
        )
        lines.append(
            {
                "Model": make.__name__,
                "Sampler": warm.result.kernel.sampler.traits().label,
                "Value, ms": number(1e3 * alone),
                "With gradient, ms": number(1e3 * both),
                "Ratio": number(both / alone),
            }
        )
    table(f"The cost of a gradient, {CHAINS} chains of {DRAWS} draws", lines)


def blackjax_loss(problem: Problem, step_size: float, parameters: Any, key: Any, positions: Any):
    """The same chains and the same estimator, with no error bar and no checks."""
    import blackjax

    fixed = functools.partial(problem.logdensity, jax.lax.stop_gradient(parameters))
    chains = len(positions)
    hmc = blackjax.hmc(fixed, step_size, jnp.ones(problem.start.shape), LEAPS)

    def advance(states: Any, keys: jax.Array) -> Any:
        states, _ = jax.vmap(hmc.step)(keys, states)
        return states, states.position

    keys = jax.random.split(key, (DRAWS, chains))
    states, draws = jax.lax.scan(advance, jax.vmap(hmc.init)(positions), keys)
    heights = jax.vmap(jax.vmap(functools.partial(problem.logdensity, parameters)))(draws)
    heights -= heights.mean()
    weights, centre = jnp.exp(heights - jax.lax.stop_gradient(heights)), draws.mean((0, 1))
    totals, masses = (weights[..., None] * (draws - centre)).sum(0), weights.sum(0)[:, None]
    without = (totals.sum(0) - totals) / (masses.sum() - masses)
    mean = centre + chains * totals.sum(0) / masses.sum() - (chains - 1) * without.mean(0)
    return (mean**2).sum(), states.position


def training_step(objective: Callable[..., Any], parameters: Any, chains: Any) -> Callable[[], Any]:
    optimiser = optax.adam(1e-3)

    @jax.jit
    def step(parameters: Any, moments: Any, key: Any, chains: Any) -> Any:
        gradient, chains = jax.grad(objective, has_aux=True)(parameters, key, chains)
        updates, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(parameters, updates), moments, chains

    parameters, moments, chains = step(parameters, optimiser.init(parameters), KEY, chains)
    return functools.partial(step, parameters, moments, KEY, chains)


def training() -> None:
    """One jitted Adam step on persistent chains, with the same HMC settings on both sides."""
    lines = []
    cases = [(logistic, 0.1), (network, 0.2), (quartic, 0.2)]
    for (make, step_size), chains in itertools.product(cases, [CHAINS, 8 * CHAINS]):
        problem = make()
        sampler = jm.HMC(step_size, LEAPS)
        warm = estimate(problem, problem.parameters, KEY, problem.start, sampler, chains=chains)
        peer = functools.partial(blackjax_loss, problem, step_size)
        ours, theirs = seconds(
            training_step(functools.partial(loss, problem), problem.parameters, warm),
            training_step(peer, problem.parameters, warm.result.state.position),
        )
        lines.append(
            {
                "Model": make.__name__,
                "Chains": chains,
                "jmcmc, ms": number(1e3 * ours),
                "BlackJAX, ms": number(1e3 * theirs),
                "Ratio": number(theirs / ours),
            }
        )
    table(f"A training step of {DRAWS} draws, each of {LEAPS} leapfrog steps", lines)


def variance(repeats: int = 40) -> None:
    """The scatter over repeats of the derivative of a posterior mean in the prior's scale."""
    problem, variances = logistic(), []
    for transport in False, True:
        mean = functools.partial(estimate, problem, init=problem.start, transport=transport)
        slope = jax.jit(jax.jacfwd(lambda theta, key, mean=mean: mean(theta, key).value))
        slopes = [slope(problem.parameters, key) for key in jax.random.split(KEY, repeats)]
        variances.append(np.var(slopes, 0).sum())
    print(f"transport=True divides the variance by {number(float(variances[0] / variances[1]))}.")


def coverage(repeats: int = 1000) -> None:
    """How often a 95% interval holds the derivative of a Gamma(3, rate)'s mean, -3 / rate**2."""

    def mean(rate: jax.Array, key: Any, **options: Any) -> jm.Estimate:
        def gamma(x: jax.Array) -> jax.Array:
            return 2 * jnp.log(x) - rate * x

        return jm.expectation(key, lambda x: x, gamma, 1.0, support=jm.positive, **options)

    lines = []
    for chains, draws in [(4, 1000), (32, 250), (256, 16)]:
        slope = functools.partial(jm.derivative(mean), 1.0, chains=chains, draws=draws)
        slopes = jax.jit(jax.vmap(slope))(jax.random.split(KEY, repeats))
        low, high = slopes.interval(0.95)
        lines.append(
            {
                "Chains": chains,
                "Draws": draws,
                "Mean / truth": f"{slopes.value.mean() / -3:.3f}",
                "Covered": f"{((low < -3) & (high > -3)).mean():.1%}",
            }
        )
    table(f"Coverage of 95% intervals, {repeats} repeats", lines)


if __name__ == "__main__":
    SUITES = {suite.__name__: suite for suite in (overhead, training, variance, coverage)}
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"Unknown suite {unknown.pop()!r}. Choose from {', '.join(SUITES)}.")
    warnings.simplefilter("ignore", jm.SamplingWarning)  # A step's chains are short by design.
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    for name in sys.argv[1:] or SUITES:
        SUITES[name]()
