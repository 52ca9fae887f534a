"""Eight posteriors from posteriordb, written as a user would write them.

Data and reference draws are read from the clone of https://github.com/stan-dev/posteriordb that
the environment variable POSTERIORDB names. Simulated models are in `benchmarks.synthetic`.

    model = posterior("eight_schools")
    with model.precision():
        result = jm.sample(key, model.logdensity, model.init, support=model.support)
        model.reported(result.draws)["theta"].mean((0, 1))  # close to model.mean["theta"]
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm
from benchmarks.posteriordb import dataset, reference

Position = dict[str, Any]
UNIT_INTERVAL = jm.interval(0.0, 1.0)


@dataclass(frozen=True)
class Model:
    """A posterior, a plain start, and its means and standard deviations where they are known."""

    logdensity: Callable[[Position], jax.Array]
    init: Position
    support: dict[str, Any] = field(default_factory=dict)
    report: Callable[[Position], Position] = dict  # One position, in the reference's parameters.
    mean: dict[str, np.ndarray] | None = None
    sd: dict[str, np.ndarray] | None = None
    float64: bool = False

    def precision(self) -> AbstractContextManager[Any]:
        """The context to sample this model in."""
        return jax.enable_x64(self.float64)

    def reported(self, draws: Position) -> Position:
        """Draws (chain, draw, ...) in the reference's parameters."""
        with self.precision():
            return jax.jit(jax.vmap(jax.vmap(self.report)))(draws)


def _eight_schools(data: Position) -> Model:
    y, sigma = data["y"].astype(float), data["sigma"].astype(float)

    def logdensity(p: Position) -> jax.Array:
        return (
            stats.norm.logpdf(p["eta"]).sum()
            + stats.norm.logpdf(p["mu"], 0, 5)
            + stats.cauchy.logpdf(p["tau"], 0, 5)
            + stats.norm.logpdf(y, p["mu"] + p["tau"] * p["eta"], sigma).sum()
        )

    def report(p: Position) -> Position:
        return {"theta": p["mu"] + p["tau"] * p["eta"], "mu": p["mu"], "tau": p["tau"]}

    init = {"eta": jnp.zeros(len(y)), "mu": 0.0, "tau": 1.0}
    return Model(logdensity, init, {"tau": jm.positive}, report)


def _kidiq(data: Position) -> Model:
    score, mom_iq = data["kid_score"].astype(float), data["mom_iq"]

    def logdensity(p: Position) -> jax.Array:
        mean = p["beta"][0] + p["beta"][1] * mom_iq
        prior = stats.cauchy.logpdf(p["sigma"], 0, 2.5)
        return prior + stats.norm.logpdf(score, mean, p["sigma"]).sum()

    return Model(logdensity, {"beta": jnp.zeros(2), "sigma": 1.0}, {"sigma": jm.positive})


def _ark(data: Position) -> Model:
    order, series = int(data["K"]), data["y"]
    y = series[order:]
    lagged = jnp.stack([series[order - k : -k] for k in range(1, order + 1)], axis=1)

    def logdensity(p: Position) -> jax.Array:
        return (
            stats.norm.logpdf(p["alpha"], 0, 10)
            + stats.norm.logpdf(p["beta"], 0, 10).sum()
            + stats.cauchy.logpdf(p["sigma"], 0, 2.5)
            + stats.norm.logpdf(y, p["alpha"] + lagged @ p["beta"], p["sigma"]).sum()
        )

    init = {"alpha": 0.0, "beta": jnp.zeros(order), "sigma": 1.0}
    return Model(logdensity, init, {"sigma": jm.positive})


def _sblrc(data: Position) -> Model:
    x, y = data["X"], data["y"]

    def logdensity(p: Position) -> jax.Array:
        return (
            stats.norm.logpdf(p["beta"], 0, 10).sum()
            + stats.norm.logpdf(p["sigma"], 0, 10)
            + stats.norm.logpdf(y, x @ p["beta"], p["sigma"]).sum()
        )

    return Model(logdensity, {"beta": jnp.zeros(x.shape[1]), "sigma": 1.0}, {"sigma": jm.positive})


def _mixture(data: Position) -> Model:
    y = data["y"]

    def logdensity(p: Position) -> jax.Array:
        first = jnp.log(p["theta"]) + stats.norm.logpdf(y, p["mu"][0], p["sigma"][0])
        second = jnp.log1p(-p["theta"]) + stats.norm.logpdf(y, p["mu"][1], p["sigma"][1])
        return (
            stats.norm.logpdf(p["mu"], 0, 2).sum()
            + stats.norm.logpdf(p["sigma"], 0, 2).sum()
            + stats.beta.logpdf(p["theta"], 5, 5)
            + jnp.logaddexp(first, second).sum()
        )

    init = {"mu": jnp.array([0.0, 1.0]), "sigma": jnp.ones(2), "theta": 0.5}
    return Model(logdensity, init, {"mu": jm.ordered, "sigma": jm.positive, "theta": UNIT_INTERVAL})


def _garch(data: Position) -> Model:
    y, first_variance = data["y"], data["sigma1"] ** 2

    def report(p: Position) -> Position:
        # The flat prior on 0 < beta1 < 1 - alpha1 is the flat density on a simplex of three.
        alpha1, beta1, _ = p["weights"]
        return {"mu": p["mu"], "alpha0": p["alpha0"], "alpha1": alpha1, "beta1": beta1}

    def logdensity(position: Position) -> jax.Array:
        p = report(position)

        def step(variance: jax.Array, y_t: jax.Array) -> tuple[jax.Array, jax.Array]:
            following = p["alpha0"] + p["alpha1"] * (y_t - p["mu"]) ** 2 + p["beta1"] * variance
            return following, variance

        _, variances = jax.lax.scan(step, first_variance, y)
        return stats.norm.logpdf(y, p["mu"], jnp.sqrt(variances)).sum()

    init = {"mu": 0.0, "alpha0": 1.0, "weights": jnp.full(3, 1 / 3)}
    return Model(logdensity, init, {"alpha0": jm.positive, "weights": jm.simplex}, report)


def _gp(data: Position) -> Model:
    x, counts = data["x"].astype(float), data["k"].astype(float)
    squared_distance = (x[:, None] - x) ** 2

    def latent(p: Position) -> jax.Array:
        covariance = p["alpha"] ** 2 * jnp.exp(-squared_distance / (2 * p["rho"] ** 2))
        return jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(x))) @ p["eta"]

    def logdensity(p: Position) -> jax.Array:
        return (
            stats.gamma.logpdf(p["rho"], 25, scale=1 / 4)
            + stats.norm.logpdf(p["alpha"], 0, 2)
            + stats.norm.logpdf(p["eta"]).sum()
            + stats.poisson.logpmf(counts, jnp.exp(latent(p))).sum()
        )

    def report(p: Position) -> Position:
        return {"rho": p["rho"], "alpha": p["alpha"], "f": latent(p)}

    init = {"rho": 1.0, "alpha": 1.0, "eta": jnp.zeros(len(x))}
    return Model(logdensity, init, {"rho": jm.positive, "alpha": jm.positive}, report)


def _lotka_volterra(data: Position) -> Model:
    log_y = jnp.log(jnp.vstack([data["y_init"], data["y"]]))
    years, steps_per_year = len(data["y"]), 4
    h = 1 / steps_per_year
    centre, spread = jnp.array([1.0, 0.05, 1.0, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])

    def logdensity(p: Position) -> jax.Array:
        birth, predation, death, feeding = p["theta"]

        def slope(log_population: jax.Array) -> jax.Array:
            hares, lynxes = jnp.exp(log_population)
            return jnp.stack([birth - predation * lynxes, feeding * hares - death])

        def runge_kutta(u: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            k1 = slope(u)
            k2 = slope(u + h / 2 * k1)
            k3 = slope(u + h / 2 * k2)
            k4 = slope(u + h * k3)
            return u + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), u

        start, log_sigma = jnp.log(p["z_init"]), jnp.log(p["sigma"])
        end, path = jax.lax.scan(runge_kutta, start, length=years * steps_per_year)
        yearly = jnp.vstack([path[::steps_per_year], end])
        return (
            stats.norm.logpdf(p["theta"], centre, spread).sum()
            + (stats.norm.logpdf(start, np.log(10), 1) - start).sum()
            + (stats.norm.logpdf(log_sigma, -1, 1) - log_sigma).sum()
            + stats.norm.logpdf(log_y, yearly, p["sigma"]).sum()
        )

    init = {"theta": centre, "z_init": jnp.array([10.0, 10.0]), "sigma": jnp.exp(-jnp.ones(2))}
    return Model(logdensity, init, dict.fromkeys(init, jm.positive))


_BUILDERS = {
    "eight_schools": _eight_schools,
    "kidiq": _kidiq,
    "arK": _ark,
    "sblrc": _sblrc,
    "mixture": _mixture,
    "garch": _garch,
    "gp": _gp,
    "lotka_volterra": _lotka_volterra,
}
NAMES = tuple(_BUILDERS)


def posterior(name: str) -> Model:
    """The posterior called `name`, one of `NAMES`, with the moments of its reference draws."""
    float64 = name == "gp"  # Its Cholesky factor fails in float32.
    with jax.enable_x64(float64):
        model = _BUILDERS[name]({key: jnp.asarray(value) for key, value in dataset(name).items()})
    mean, sd = reference(name)
    return replace(model, mean=mean, sd=sd, float64=float64)
