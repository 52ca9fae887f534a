"""Seeded, simulated models: large ones, hard ones, and ones held out from tuning."""

from collections.abc import Callable
from dataclasses import replace
from math import lgamma

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import logsumexp

import jmcmc as jm
from benchmarks.models import NAMES, UNIT_INTERVAL, Model, Position, posterior


def _normal(
    x: jax.Array, mean: jax.typing.ArrayLike = 0, sd: jax.typing.ArrayLike = 1
) -> jax.Array:
    return stats.norm.logpdf(x, mean, sd).sum()


def _bernoulli(y: jax.Array, logit: jax.Array) -> jax.Array:
    return (y * logit - jax.nn.softplus(logit)).sum()


def _correlated_columns(rng: np.random.Generator, rows: int, columns: int, r: float) -> jax.Array:
    """Standard normal predictors whose correlation is r^|i - j|."""
    lag = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    return jnp.asarray(rng.normal(size=(rows, columns)) @ np.linalg.cholesky(r**lag).T)


def _coin_flips(rng: np.random.Generator, logit: jax.typing.ArrayLike) -> jax.Array:
    return jnp.asarray(rng.logistic(size=np.shape(logit)) < logit, float)


def gaussian(rng: np.random.Generator, size: int = 1000, stretched: int = 20) -> Model:
    """Scales from 0.1 to 10, and under them random directions stretched up to 10 times."""
    scale, centre = np.geomspace(0.1, 10, size), rng.normal(size=size)
    directions = np.linalg.qr(rng.normal(size=(size, stretched)))[0]
    stretch = np.geomspace(10, 1, stretched)
    sd = scale * np.sqrt(1 + directions**2 @ (stretch**2 - 1))
    scales, mean, basis, shrink = map(jnp.asarray, (scale, centre, directions, 1 / stretch - 1))

    def logdensity(p: Position) -> jax.Array:
        z = (p["x"] - mean) / scales
        return _normal(z + basis @ (shrink * (z @ basis)))

    return Model(logdensity, {"x": jnp.zeros(size)}, mean={"x": centre}, sd={"x": sd})


def rotated_gaussian(rng: np.random.Generator, shape: tuple[int, int] = (25, 40)) -> Model:
    """Principal sds from 0.1 to 10, rotated so that no diagonal or low-rank metric fits them."""
    # A Kronecker product of two rotations mixes all coordinates, at little cost.
    rotations = [np.linalg.qr(rng.normal(size=(size, size)))[0] for size in shape]
    principal = rng.permutation(np.geomspace(0.1, 10, np.prod(shape))).reshape(shape)
    centre = rng.normal(size=shape)
    sd = np.sqrt(rotations[0] ** 2 @ principal**2 @ rotations[1].T ** 2)
    left, right, scales, mean = map(jnp.asarray, (*rotations, principal, centre))

    def logdensity(p: Position) -> jax.Array:
        return _normal(left.T @ (p["x"] - mean) @ right / scales)

    return Model(logdensity, {"x": jnp.zeros(shape)}, mean={"x": centre}, sd={"x": sd})


def volatility(rng: np.random.Generator, size: int = 2500) -> Model:
    """Stochastic volatility, non-centred, with an AR(1) log variance."""

    def log_variance(p: Position) -> jax.Array:
        def compose(first: tuple, second: tuple) -> tuple:
            return first[0] * second[0], second[0] * first[1] + second[1]

        shocks = (p["sigma"] * p["z"]).at[0].divide(jnp.sqrt(1 - p["phi"] ** 2))
        return p["mu"] + jax.lax.associative_scan(compose, (jnp.full(size, p["phi"]), shocks))[1]

    truth = {"mu": -1.0, "phi": 0.95, "sigma": 0.25, "z": rng.normal(size=size)}
    returns = jnp.exp(jax.jit(log_variance)(truth) / 2) * rng.normal(size=size)

    def logdensity(p: Position) -> jax.Array:
        return (
            stats.cauchy.logpdf(p["mu"], 0, 10)
            + stats.beta.logpdf(p["phi"], 20, 1.5)
            + stats.cauchy.logpdf(p["sigma"], 0, 5)
            + _normal(p["z"])
            + _normal(returns, 0, jnp.exp(log_variance(p) / 2))
        )

    init = {"mu": 0.0, "phi": 0.5, "sigma": 1.0, "z": jnp.zeros(size)}
    return Model(logdensity, init, {"phi": UNIT_INTERVAL, "sigma": jm.positive})


def hierarchical(rng: np.random.Generator, groups: int = 500, rows: int = 5000) -> Model:
    """An intercept and a slope for each group, non-centred."""
    group, x = jnp.asarray(rng.integers(groups, size=rows)), jnp.asarray(rng.normal(size=rows))

    def mean(p: Position) -> jax.Array:
        intercept, slope = p["mu"][:, None] + p["tau"][:, None] * p["z"]
        return intercept[group] + slope[group] * x

    z = rng.normal(size=(2, groups))
    truth = {"mu": jnp.array([1.0, -0.5]), "tau": jnp.array([0.7, 0.3]), "z": z}
    y = mean(truth) + rng.normal(size=rows)

    def logdensity(p: Position) -> jax.Array:
        prior = _normal(p["mu"], 0, 5) + _normal(p["tau"], 0, 2) + _normal(p["sigma"], 0, 2)
        return prior + _normal(p["z"]) + _normal(y, mean(p), p["sigma"])

    init = {"mu": jnp.zeros(2), "tau": jnp.ones(2), "z": jnp.zeros((2, groups)), "sigma": 1.0}
    return Model(logdensity, init, {"tau": jm.positive, "sigma": jm.positive})


def logistic(rng: np.random.Generator, rows: int = 50_000, columns: int = 100) -> Model:
    x = _correlated_columns(rng, rows, columns, 0.5)
    y = _coin_flips(rng, x @ rng.normal(0, 0.2, columns))

    def logdensity(p: Position) -> jax.Array:
        return _normal(p["beta"], 0, 2.5) + _bernoulli(y, x @ p["beta"])

    return Model(logdensity, {"beta": jnp.zeros(columns)})


_SCHOOLS = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])


def _schools_quadrature() -> tuple[np.ndarray, ...]:
    """A column of values of tau, with each one's weight, and mu's mean and variance there."""
    y, sigma = _SCHOOLS
    tau = np.geomspace(1e-5, 1e3, 4000)[:, None]
    total = sigma**2 + tau**2
    mu_variance = 1 / (1 / 25 + (1 / total).sum(1, keepdims=True))
    mu = mu_variance * (y / total).sum(1, keepdims=True)
    misfit = (np.log(total) + y**2 / total).sum(1, keepdims=True) - mu**2 / mu_variance
    weight = tau / (25 + tau**2) * np.sqrt(mu_variance) * np.exp(-misfit / 2)
    weight /= weight.sum()
    return tau, weight, mu, mu_variance


def schools_quantile(probability: float) -> float:
    """Of tau, in `centred_schools`."""
    tau, weight, *_ = _schools_quadrature()
    return float(np.interp(probability, weight.cumsum(), tau[:, 0]))


def centred_schools(_: np.random.Generator) -> Model:
    """Eight schools (Rubin 1981), centred. Given tau it is Gaussian, so quadrature is exact."""
    y, sigma = _SCHOOLS

    def logdensity(p: Position) -> jax.Array:
        prior = _normal(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
        return prior + _normal(p["theta"], p["mu"], p["tau"]) + _normal(p["theta"], y, sigma)

    tau, weight, mu, mu_variance = _schools_quadrature()
    total = sigma**2 + tau**2
    pooling = sigma**2 / total
    given_tau = {
        "tau": (tau, 0),
        "mu": (mu, mu_variance),
        "theta": (y + pooling * (mu - y), pooling * tau**2 + pooling**2 * mu_variance),
    }
    mean = {name: (weight * m).sum(0).squeeze() for name, (m, _) in given_tau.items()}
    sd = {
        name: np.sqrt((weight * (variance + (m - mean[name]) ** 2)).sum(0).squeeze())
        for name, (m, variance) in given_tau.items()
    }
    init = {"theta": jnp.zeros(8), "mu": 0.0, "tau": 1.0}
    return Model(logdensity, init, {"tau": jm.positive}, mean=mean, sd=sd)


def funnel(_: np.random.Generator, size: int = 9) -> Model:
    """Neal's funnel, judged on v and x / exp(v / 2): no run could estimate the sd of x itself."""

    def logdensity(p: Position) -> jax.Array:
        return _normal(p["v"], 0, 3) + _normal(p["x"], 0, jnp.exp(p["v"] / 2))

    return Model(
        logdensity,
        {"v": 0.0, "x": jnp.zeros(size)},
        report=lambda p: {"v": p["v"], "z": p["x"] / jnp.exp(p["v"] / 2)},
        mean={"v": np.zeros(()), "z": np.zeros(size)},
        sd={"v": np.array(3.0), "z": np.ones(size)},
    )


def banana(_: np.random.Generator, bend: float = 0.03) -> Model:
    """The twisted Gaussian of Haario, Saksman and Tamminen (1999)."""

    def logdensity(p: Position) -> jax.Array:
        return _normal(p["x"][0], 0, 10) + _normal(p["x"][1], bend * (p["x"][0] ** 2 - 100))

    sd = np.array([10, np.sqrt(1 + 2 * (100 * bend) ** 2)])
    return Model(logdensity, {"x": jnp.zeros(2)}, mean={"x": np.zeros(2)}, sd={"x": sd})


def correlated_regression(rng: np.random.Generator, rows: int = 5000, columns: int = 25) -> Model:
    x = _correlated_columns(rng, rows, columns, 0.98) + rng.normal(size=columns)
    y = 8 + x @ rng.normal(0, 0.5, columns) + rng.normal(0, 0.12, rows)

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["beta"])
            + stats.t.logpdf(p["intercept"], 3, 8, 10)
            + stats.t.logpdf(p["sigma"], 3, 0, 10)
            + _normal(y, p["intercept"] + x @ p["beta"], p["sigma"])
        )

    init = {"intercept": 0.0, "beta": jnp.zeros(columns), "sigma": 1.0}
    return Model(logdensity, init, {"sigma": jm.positive})


def item_response(rng: np.random.Generator, people: int = 100, items: int = 20) -> Model:
    """The two-parameter logistic model."""

    def logit(p: Position) -> jax.Array:
        return p["discrimination"] * (p["ability"][:, None] - p["difficulty"])

    truth = {
        "ability": rng.normal(size=people),
        "difficulty": rng.normal(size=items),
        "discrimination": rng.lognormal(0, 0.4, items),
    }
    y = _coin_flips(rng, logit(truth))

    def logdensity(p: Position) -> jax.Array:
        log_discrimination = jnp.log(p["discrimination"])
        return (
            _normal(p["ability"])
            + _normal(p["difficulty"], p["mu"], p["tau"])
            + _normal(log_discrimination, 0, 0.5)
            - log_discrimination.sum()
            + _normal(p["mu"], 0, 5)
            + stats.cauchy.logpdf(p["tau"], 0, 2)
            + _bernoulli(y, logit(p))
        )

    init = {"ability": jnp.zeros(people), "difficulty": jnp.zeros(items), "mu": 0.0, "tau": 1.0}
    support = {"discrimination": jm.positive, "tau": jm.positive}
    return Model(logdensity, init | {"discrimination": jnp.ones(items)}, support)


def hidden_markov(rng: np.random.Generator, size: int = 100) -> Model:
    """Two hidden states, summed out by the forward algorithm."""
    states = np.cumsum(rng.random(size) < 0.2) % 2
    y = jnp.asarray(rng.normal(np.array([3.0, 9.0])[states]))

    def logdensity(p: Position) -> jax.Array:
        log_transition = jnp.log(jnp.stack([p["from_low"], p["from_high"]]))
        emissions = stats.norm.logpdf(y[:, None], p["mu"])

        def forward(belief: jax.Array, emission: jax.Array) -> tuple[jax.Array, None]:
            return logsumexp(belief[:, None] + log_transition, axis=0) + emission, None

        belief, _ = jax.lax.scan(forward, emissions[0], emissions[1:])
        return _normal(p["mu"], jnp.array([3.0, 10.0])) + logsumexp(belief)

    even = jnp.ones(2) / 2
    init = {"mu": jnp.array([0.0, 1.0]), "from_low": even, "from_high": even}
    support = {"mu": jm.ordered, "from_low": jm.simplex, "from_high": jm.simplex}
    return Model(logdensity, init, support)


def radon(rng: np.random.Generator, counties: int = 85, homes: int = 919) -> Model:
    """Centred varying intercepts, with counties of very different sizes."""
    county = jnp.asarray(rng.choice(counties, homes, p=rng.dirichlet(np.full(counties, 0.7))))
    floor = jnp.asarray(rng.random(homes) < 0.17, float)
    y = rng.normal(1.5, 0.33, counties)[county] - 0.7 * floor + rng.normal(0, 0.75, homes)

    def logdensity(p: Position) -> jax.Array:
        prior = _normal(p["mu"], 0, 10) + _normal(p["beta"], 0, 10)
        prior += _normal(p["tau"]) + _normal(p["sigma"]) + _normal(p["alpha"], p["mu"], p["tau"])
        return prior + _normal(y, p["alpha"][county] + p["beta"] * floor, p["sigma"])

    init = {"alpha": jnp.zeros(counties), "mu": 0.0, "beta": 0.0, "tau": 1.0, "sigma": 1.0}
    return Model(logdensity, init, {"tau": jm.positive, "sigma": jm.positive})


def poisson_glmm(rng: np.random.Generator, years: int = 40) -> Model:
    """Yearly counts with a cubic trend and a random effect for each year."""
    trend = jnp.vander(jnp.linspace(-1.7, 1.7, years), 4, increasing=True)
    log_rate = trend @ jnp.array([4.2, 1.2, 0.0, -0.2]) + rng.normal(0, 0.2, years)
    counts = jnp.asarray(rng.poisson(np.exp(log_rate)), float)

    def logdensity(p: Position) -> jax.Array:
        rate = jnp.exp(trend @ p["beta"] + p["effect"])
        prior = _normal(p["beta"], 0, 10) + _normal(p["tau"], 0, 2)
        return prior + _normal(p["effect"], 0, p["tau"]) + stats.poisson.logpmf(counts, rate).sum()

    init = {"beta": jnp.zeros(4), "effect": jnp.zeros(years), "tau": 1.0}
    return Model(logdensity, init, {"tau": jm.positive})


def student_regression(rng: np.random.Generator, rows: int = 300) -> Model:
    """Predictors in their raw units, and unknown degrees of freedom."""
    x = jnp.asarray(rng.normal([1, 66, 0.5, 2000], [0, 4, 0.2, 8], (rows, 4)))
    y = x @ jnp.array([-90, 0.4, -3, 0.05]) + 2 * rng.standard_t(3, rows)

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["beta"], 0, 100)
            + stats.gamma.logpdf(p["nu"], 2, scale=10)
            + stats.cauchy.logpdf(p["sigma"], 0, 5)
            + stats.t.logpdf(y, p["nu"], x @ p["beta"], p["sigma"]).sum()
        )

    init = {"beta": jnp.zeros(4), "nu": 1.0, "sigma": 1.0}
    return Model(logdensity, init, {"nu": jm.positive, "sigma": jm.positive})


def small_datasets(count: int = 200, rows: int = 50) -> tuple[jax.Array, jax.Array]:
    """Predictors (count, rows, 3) and responses (count, rows), for `small_regression`."""
    rng = np.random.default_rng(0)
    x = rng.normal([1, 2, -1], [0, 1, 3], (count, rows, 3))
    noise = rng.lognormal(0, 0.5, (count, 1)) * rng.normal(size=(count, rows))
    y = np.einsum("nij,nj->ni", x, rng.normal(0, 2, (count, 3))) + noise
    return jnp.asarray(x), jnp.asarray(y)


def small_regression(x: jax.Array, y: jax.Array) -> Model:
    """Regression with the prior 1 / sigma, whose posterior moments are known in closed form."""

    def logdensity(p: Position) -> jax.Array:
        return _normal(y, x @ p["beta"], p["sigma"]) - jnp.log(p["sigma"])

    return Model(logdensity, {"beta": jnp.zeros(3), "sigma": 1.0}, {"sigma": jm.positive})


def solved_regression(x: jax.Array, y: jax.Array) -> Model:
    """`small_regression` with its moments: beta is Student's t, and sigma² is inverse gamma."""
    design = np.asarray(x, np.float64)
    beta, (residual,), rank, _ = np.linalg.lstsq(design, np.asarray(y, np.float64))
    freedom = len(design) - rank
    variance = residual / (freedom - 2)
    sigma = np.sqrt(residual / 2) * np.exp(lgamma((freedom - 1) / 2) - lgamma(freedom / 2))
    sd = {
        "beta": np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design))),
        "sigma": np.sqrt(variance - sigma**2),
    }
    return replace(small_regression(x, y), mean={"beta": beta, "sigma": sigma}, sd=sd)


def _by_name(*builders: Callable[..., Model]) -> dict[str, Callable[..., Model]]:
    return {builder.__name__: builder for builder in builders}


LARGE = _by_name(gaussian, rotated_gaussian, volatility, hierarchical, logistic)
HARD = _by_name(centred_schools, funnel, banana)
HELD_OUT = _by_name(
    correlated_regression, item_response, hidden_markov, radon, poisson_glmm, student_regression
)


def model(name: str) -> Model:
    """The model called `name`: one of `LARGE`, `HARD`, `HELD_OUT` or posteriordb's `NAMES`."""
    if name in NAMES:
        return posterior(name)
    return (LARGE | HARD | HELD_OUT)[name](np.random.default_rng(0))
