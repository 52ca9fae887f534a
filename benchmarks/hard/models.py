"""The posteriors as a user of jmcmc would write them, with the parameters of their PyMC ports."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import logit
from jax.typing import ArrayLike

import jmcmc as jm
from benchmarks.hard.catalogue import dataset
from benchmarks.models import UNIT_INTERVAL, Model, Position
from benchmarks.posteriordb import Arrays
from examples import pump_failures as pumps

UP_TO_5, UP_TO_100 = jm.interval(0.0, 5.0), jm.interval(0.0, 100.0)
SAMPLERS = {"pump_failures": pumps.sampler}  # The others take the default.
_BUILDERS: dict[str, Callable[[Arrays], Model]] = {}


def posterior(name: str) -> Model:
    """The posterior called `name`, one of `catalogue.POSTERIORS`."""
    return _BUILDERS[name](dataset(name))


def dimension(name: str) -> int:
    return sum(map(np.size, posterior(name).init.values()))


def _listed(builder: Callable[[Arrays], Model]) -> Callable[[Arrays], Model]:
    _BUILDERS[builder.__name__] = builder
    return builder


def _normal(x: ArrayLike, mean: ArrayLike = 0, sd: ArrayLike = 1) -> jax.Array:
    return stats.norm.logpdf(x, mean, sd).sum()


def _lognormal(x: ArrayLike, mean: ArrayLike, sd: ArrayLike) -> jax.Array:
    return _normal(jnp.log(x), mean, sd) - jnp.log(x).sum()


def _inverse_gamma(x: jax.Array, shape: ArrayLike, scale: ArrayLike) -> jax.Array:
    return -(shape + 1) * jnp.log(x) - scale / x


def _poisson_log(counts: ArrayLike, log_rate: jax.Array) -> jax.Array:
    return (counts * log_rate - jnp.exp(log_rate)).sum()


def _binomial_logit(successes: ArrayLike, trials: ArrayLike, logits: jax.Array) -> jax.Array:
    return successes * logits - trials * jax.nn.softplus(logits)


def _bernoulli_logit(y: ArrayLike, logits: jax.Array) -> jax.Array:
    return _binomial_logit(y, 1, logits).sum()


@_listed
def pump_failures(_: Arrays) -> Model:
    return Model(pumps.logdensity, pumps.init, dict.fromkeys(pumps.init, pumps.support))


@_listed
def heights(_: Arrays) -> Model:
    """The README's model."""
    y = jnp.array([1.62, 1.75, 1.70, 1.81, 1.68, 1.77, 1.59, 1.73])

    def logdensity(p: Position) -> jax.Array:
        return stats.expon.logpdf(p["sd"]) + _normal(y, p["mean"], p["sd"])

    return Model(logdensity, {"mean": 0.0, "sd": 1.0}, {"sd": jm.positive})


@_listed
def dogs(data: Arrays) -> Model:
    shocked = data["y"].astype(float)
    shocks = shocked.cumsum(1) - shocked
    escapes = np.arange(data["n_trials"]) - shocks

    def logdensity(p: Position) -> jax.Array:
        return stats.bernoulli.logpmf(shocked, p["a"] ** shocks * p["b"] ** escapes).sum()

    return Model(logdensity, {"a": 0.5, "b": 0.5}, {"a": UNIT_INTERVAL, "b": UNIT_INTERVAL})


@_listed
def eight_schools_centred(data: Arrays) -> Model:
    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["mu"], 0, 5)
            + stats.cauchy.logpdf(p["tau"], 0, 5)
            + _normal(p["theta"], p["mu"], p["tau"])
            + _normal(data["y"], p["theta"], data["sigma"])
        )

    init = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(data["J"])}
    return Model(logdensity, init, {"tau": jm.positive})


@_listed
def pilots(data: Arrays) -> Model:
    group, scenario = data["group_id"] - 1, data["scenario_id"] - 1

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["mu_a"])
            + _normal(p["mu_b"])
            + _normal(p["a"], 10 * p["mu_a"], p["sigma_a"])
            + _normal(p["b"], 10 * p["mu_b"], p["sigma_b"])
            + _normal(data["y"], p["a"][group] + p["b"][scenario], p["sigma_y"])
        )

    scales = dict.fromkeys(("sigma_a", "sigma_b", "sigma_y"), 1.0)
    effects = {"a": np.zeros(data["n_groups"]), "b": np.zeros(data["n_scenarios"])}
    init = {"mu_a": 0.0, "mu_b": 0.0} | effects | scales
    return Model(logdensity, init, dict.fromkeys(scales, UP_TO_100))


@_listed
def seeds(data: Arrays) -> Model:
    x1, x2 = data["x1"], data["x2"]
    alphas = dict.fromkeys(("alpha0", "alpha1", "alpha2", "alpha12"), 0.0)

    def logdensity(p: Position) -> jax.Array:
        fixed = p["alpha0"] + p["alpha1"] * x1 + p["alpha2"] * x2 + p["alpha12"] * x1 * x2
        return (
            sum(_normal(p[name], 0, 1000) for name in alphas)
            + stats.gamma.logpdf(p["tau"], 0.001, scale=1000)
            + _normal(p["b"], 0, 1 / jnp.sqrt(p["tau"]))
            + _binomial_logit(data["n"], data["N"], fixed + p["b"]).sum()
        )

    return Model(logdensity, alphas | {"tau": 1.0, "b": np.zeros(data["I"])}, {"tau": jm.positive})


@_listed
def glmm_poisson(data: Arrays) -> Model:
    year = data["year"]

    def logdensity(p: Position) -> jax.Array:
        trend = p["alpha"] + p["beta1"] * year + p["beta2"] * year**2 + p["beta3"] * year**3
        return _normal(p["eps"], 0, p["sigma"]) + _poisson_log(data["C"], trend + p["eps"])

    bounds = {"alpha": (-20, 20), "beta1": (-10, 10), "beta2": (-10, 20), "beta3": (-10, 10)}
    init = dict.fromkeys(bounds, 0.0) | {"sigma": 1.0, "eps": np.zeros(data["n"])}
    support = {name: jm.interval(*ends) for name, ends in bounds.items()}
    return Model(logdensity, init, support | {"sigma": UP_TO_5})


@_listed
def prophet(data: Arrays) -> Model:
    """With a linear trend, which is what this data set asks for."""
    t, x = data["t"], data["X"]
    since_change = np.maximum(t[:, None] - data["t_change"], 0)

    def logdensity(p: Position) -> jax.Array:
        trend = p["m"] + p["k"] * t + since_change @ p["delta"]
        mean = trend * (1 + x @ (p["beta"] * data["s_m"])) + x @ (p["beta"] * data["s_a"])
        return (
            _normal(p["k"], 0, 5)
            + _normal(p["m"], 0, 5)
            + stats.laplace.logpdf(p["delta"], 0, data["tau"]).sum()
            + _normal(p["sigma_obs"], 0, 0.5)
            + _normal(p["beta"], 0, data["sigmas"])
            + _normal(data["y"], mean, p["sigma_obs"])
        )

    init = {"k": 0.0, "m": 0.0, "sigma_obs": 1.0}
    init |= {"delta": np.zeros(data["S"]), "beta": np.zeros(data["K"])}
    return Model(logdensity, init, {"sigma_obs": jm.positive})


@_listed
def rats(data: Arrays) -> Model:
    rat, age = data["rat"] - 1, data["x"] - data["xbar"]

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["mu_alpha"], 0, 100)
            + _normal(p["mu_beta"], 0, 100)
            + _normal(p["alpha"], p["mu_alpha"], p["sigma_alpha"])
            + _normal(p["beta"], p["mu_beta"], p["sigma_beta"])
            + _normal(data["y"], p["alpha"][rat] + p["beta"][rat] * age, p["sigma_y"])
        )

    scales = dict.fromkeys(("sigma_alpha", "sigma_beta", "sigma_y"), 1.0)
    effects = dict.fromkeys(("alpha", "beta"), np.zeros(data["N"]))
    init = {"mu_alpha": 0.0, "mu_beta": 0.0} | effects | scales
    return Model(logdensity, init, dict.fromkeys(scales, jm.positive))


@_listed
def accel_gp(data: Arrays) -> Model:
    """Two Gaussian processes in a Hilbert-space basis: the mean, and the log of the noise's sd."""
    parts = ("1", "sigma_1")

    def process(p: Position, part: str) -> jax.Array:
        sd, length = p[f"sdgp_{part}"], p[f"lscale_{part}"]
        frequency = data[f"slambda_{part}"][:, 0]
        # The root of the spectral density, in one step: the density itself underflows.
        weight = (
            sd * jnp.sqrt(np.sqrt(2 * np.pi) * length) * jnp.exp(-((length * frequency) ** 2) / 4)
        )
        return data[f"Xgp_{part}"] @ (weight * p[f"zgp_{part}"])

    def prior(p: Position, part: str) -> jax.Array:
        return (
            stats.t.logpdf(p[f"sdgp_{part}"], 3, 0, 36)
            + _inverse_gamma(p[f"lscale_{part}"], 1.124909, 0.0177)
            + _normal(p[f"zgp_{part}"])
        )

    def logdensity(p: Position) -> jax.Array:
        mean, log_sd = (
            p["Intercept"] + process(p, "1"),
            p["Intercept_sigma"] + process(p, "sigma_1"),
        )
        return (
            stats.t.logpdf(p["Intercept"], 3, -13, 36)
            + stats.t.logpdf(p["Intercept_sigma"], 3, 0, 10)
            + sum(prior(p, part) for part in parts)
            + _normal(data["Y"], mean, jnp.exp(log_sd))
        )

    scales = {f"{name}_{part}": 1.0 for name in ("sdgp", "lscale") for part in parts}
    weights = {f"zgp_{part}": np.zeros(data[f"NBgp_{part}"]) for part in parts}
    init = {"Intercept": 0.0, "Intercept_sigma": 0.0} | scales | weights
    return Model(logdensity, init, dict.fromkeys(scales, jm.positive))


@_listed
def radon_centred(data: Arrays) -> Model:
    county = data["county_idx"] - 1

    def logdensity(p: Position) -> jax.Array:
        fixed = p["beta"][0] * data["log_uppm"] + p["beta"][1] * data["floor_measure"]
        return (
            _normal(p["sigma_alpha"])
            + _normal(p["sigma_y"])
            + _normal(p["mu_alpha"], 0, 10)
            + _normal(p["beta"], 0, 10)
            + _normal(p["alpha"], p["mu_alpha"], p["sigma_alpha"])
            + _normal(data["log_radon"], p["alpha"][county] + fixed, p["sigma_y"])
        )

    scales = {"sigma_alpha": 1.0, "sigma_y": 1.0}
    init = {"mu_alpha": 0.0, "beta": np.zeros(2), "alpha": np.zeros(data["J"])} | scales
    return Model(logdensity, init, dict.fromkeys(scales, jm.positive))


@_listed
def election88(data: Arrays) -> Model:
    factors = {"a": "age", "b": "edu", "c": "age_edu", "d": "state", "e": "region_full"}
    levels = {name: data[factor] - 1 for name, factor in factors.items()}
    black, female = data["black"], data["female"]
    x = np.column_stack([np.ones(data["N"]), black, female, data["v_prev_full"], female * black])

    def logdensity(p: Position) -> jax.Array:
        logits = x @ p["beta"] + sum(p[name][level] for name, level in levels.items())
        return (
            sum(_normal(p[name], 0, p[f"sigma_{name}"]) for name in factors)
            + _normal(p["beta"], 0, 100)
            + _bernoulli_logit(data["y"], logits)
        )

    scales = {f"sigma_{name}": 1.0 for name in factors}
    effects = {name: np.zeros(data[f"n_{factor}"]) for name, factor in factors.items()}
    init = {"beta": np.zeros(5)} | effects | scales
    return Model(logdensity, init, dict.fromkeys(scales, UP_TO_100))


@_listed
def irt_2pl(data: Arrays) -> Model:
    scales = dict.fromkeys(("sigma_theta", "sigma_a", "sigma_b"), 1.0)

    def logdensity(p: Position) -> jax.Array:
        return (
            sum(stats.cauchy.logpdf(p[name], 0, 2) for name in scales)
            + _normal(p["theta"], 0, p["sigma_theta"])
            + _lognormal(p["a"], 0, p["sigma_a"])
            + _normal(p["mu_b"], 0, 5)
            + _normal(p["b"], p["mu_b"], p["sigma_b"])
            + _bernoulli_logit(data["y"], p["a"][:, None] * (p["theta"] - p["b"][:, None]))
        )

    items = {"a": np.ones(data["I"]), "b": np.zeros(data["I"]), "mu_b": 0.0}
    init = {"theta": np.zeros(data["J"])} | items | scales
    return Model(logdensity, init, dict.fromkeys([*scales, "a"], jm.positive))


@_listed
def radon_slopes(data: Arrays) -> Model:
    county, floor = data["county_idx"] - 1, data["floor_measure"]
    scales = dict.fromkeys(("sigma_alpha", "sigma_beta", "sigma_y"), 1.0)

    def logdensity(p: Position) -> jax.Array:
        alpha = p["mu_alpha"] + p["sigma_alpha"] * p["alpha_raw"]
        beta = p["mu_beta"] + p["sigma_beta"] * p["beta_raw"]
        return (
            sum(_normal(p[name]) for name in (*scales, "alpha_raw", "beta_raw"))
            + _normal(p["mu_alpha"], 0, 10)
            + _normal(p["mu_beta"], 0, 10)
            + _normal(data["log_radon"], alpha[county] + floor * beta[county], p["sigma_y"])
        )

    effects = dict.fromkeys(("alpha_raw", "beta_raw"), np.zeros(data["J"]))
    init = {"mu_alpha": 0.0, "mu_beta": 0.0} | effects | scales
    return Model(logdensity, init, dict.fromkeys(scales, jm.positive))


@_listed
def glmm1(data: Arrays) -> Model:
    site = data["obssite"] - 1

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["mu_alpha"], 0, 10)
            + _normal(p["alpha"], p["mu_alpha"], p["sd_alpha"])
            + _poisson_log(data["obs"], p["alpha"][site])
        )

    init = {"mu_alpha": 0.0, "sd_alpha": 1.0, "alpha": np.zeros(data["nsite"])}
    return Model(logdensity, init, {"sd_alpha": UP_TO_5})


@_listed
def mh(data: Arrays) -> Model:
    """Capture and recapture. An animal that was never caught may not exist."""
    captures = data["y"]

    def logdensity(p: Position) -> jax.Array:
        logits = logit(p["mean_p"]) + p["sigma"] * p["eps_raw"]
        present = jnp.log(p["omega"]) + _binomial_logit(captures, data["T"], logits)
        either = jnp.logaddexp(present, jnp.log1p(-p["omega"]))
        return _normal(p["eps_raw"]) + jnp.where(captures > 0, present, either).sum()

    init = {"omega": 0.5, "mean_p": 0.5, "sigma": 1.0, "eps_raw": np.zeros(data["M"])}
    support = {"omega": UNIT_INTERVAL, "mean_p": UNIT_INTERVAL, "sigma": UP_TO_5}
    return Model(logdensity, init, support)


@_listed
def radon_county(data: Arrays) -> Model:
    county = data["county"] - 1

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["mu_a"])
            + _normal(p["a"], p["mu_a"], p["sigma_a"])
            + _normal(data["y"], p["a"][county], p["sigma_y"])
        )

    init = {"mu_a": 0.0, "sigma_a": 1.0, "sigma_y": 1.0, "a": np.zeros(data["J"])}
    return Model(logdensity, init, {"sigma_a": UP_TO_100, "sigma_y": UP_TO_100})


@_listed
def uk_drivers(data: Arrays) -> Model:
    """A level that walks, and seasonal terms whose sum over any twelve months is near zero."""
    y = data["y"]

    def logdensity(p: Position) -> jax.Array:
        sigma = jnp.exp(p["sigma_raw"]).cumsum()
        totals = jnp.append(0, p["seasonal"].cumsum())
        mean = p["mu"] + p["seasonal"] + p["beta"] * data["x"] + p["lambda"] * data["w"]
        return (
            _normal(p["sigma_raw"])
            + stats.t.logpdf(sigma, 4).sum()
            + _normal(totals[12:] - totals[:-12], 0, sigma[0])
            + _normal(jnp.diff(p["mu"]), 0, sigma[1])
            + _normal(y, mean, sigma[2])
        )

    init = {"mu": np.full(len(y), y.mean()), "seasonal": np.zeros(len(y))}
    init |= {"beta": 0.0, "lambda": 0.0, "sigma_raw": np.zeros(3)}
    low, high = y.mean() - 3 * y.std(), y.mean() + 3 * y.std()
    return Model(logdensity, init, {"mu": jm.interval(low, high)})


@_listed
def latent_regression_irt(data: Arrays) -> Model:
    item, person = data["ii"] - 1, data["jj"] - 1
    covariates = data["W"].astype(float)
    covariates[:, 1:] -= covariates[:, 1:].mean(0)  # They are binary, so need no scaling.

    def logdensity(p: Position) -> jax.Array:
        beta = jnp.append(p["beta_free"], -p["beta_free"].sum())
        return (
            _lognormal(p["alpha"], 1, 1)
            + _normal(p["beta_free"], 0, 3)
            + stats.t.logpdf(p["lambda_adj"], 3).sum()
            + _normal(p["theta"], covariates @ p["lambda_adj"])
            + _bernoulli_logit(data["y"], p["alpha"][item] * p["theta"][person] - beta[item])
        )

    init = {"alpha": np.ones(data["I"]), "beta_free": np.zeros(data["I"] - 1)}
    init |= {"lambda_adj": np.zeros(data["K"]), "theta": np.zeros(data["J"])}
    return Model(logdensity, init, {"alpha": jm.positive})


@_listed
def lsat(data: Arrays) -> Model:
    answers = data["response"].repeat(np.diff(data["culm"], prepend=0), axis=0).T

    def logdensity(p: Position) -> jax.Array:
        return (
            _normal(p["alpha"], 0, 100)
            + _normal(p["beta"], 0, 100)
            + _normal(p["theta"])
            + _bernoulli_logit(answers, p["beta"] * p["theta"] - p["alpha"][:, None])
        )

    init = {"alpha": np.zeros(data["T"]), "beta": 1.0, "theta": np.zeros(data["N"])}
    return Model(logdensity, init, {"beta": jm.positive})


@_listed
def ovarian(data: Arrays) -> Model:
    """Logistic regression with a regularised horseshoe prior."""

    def logdensity(p: Position) -> jax.Array:
        slab, scale = data["slab_scale"] * jnp.sqrt(p["caux"]), p["tau"] * p["lambda"]
        beta = p["z"] * slab * scale / jnp.sqrt(slab**2 + scale**2)
        return (
            _normal(p["beta0"], 0, data["scale_icept"])
            + _normal(p["z"])
            + stats.t.logpdf(p["tau"], data["nu_global"], 0, 2 * data["scale_global"])
            + stats.t.logpdf(p["lambda"], data["nu_local"]).sum()
            + _inverse_gamma(p["caux"], data["slab_df"] / 2, data["slab_df"] / 2)
            + _bernoulli_logit(data["y"], p["beta0"] + data["x"] @ beta)
        )

    scales = {"tau": 1.0, "lambda": np.ones(data["d"]), "caux": 1.0}
    init = {"beta0": 0.0, "z": np.zeros(data["d"])} | scales
    return Model(logdensity, init, dict.fromkeys(scales, jm.positive))


@_listed
def bym2(data: Arrays) -> Model:
    one, other, log_exposure = data["node1"] - 1, data["node2"] - 1, np.log(data["E"])

    def logdensity(p: Position) -> jax.Array:
        rho, phi = p["rho"], p["phi"]
        effect = jnp.sqrt(1 - rho) * p["theta"] + jnp.sqrt(rho / data["scaling_factor"]) * phi
        return (
            sum(_normal(p[name]) for name in ("beta0", "sigma", "theta", "phi"))
            + stats.beta.logpdf(rho, 0.5, 0.5)
            + _normal(phi[one] - phi[other])
            + _normal(phi.sum(), 0, 0.001 * data["N"])
            + _poisson_log(data["y"], log_exposure + p["beta0"] + p["sigma"] * effect)
        )

    effects = dict.fromkeys(("theta", "phi"), np.zeros(data["N"]))
    init = {"beta0": 0.0, "sigma": 1.0, "rho": 0.5} | effects
    return Model(logdensity, init, {"sigma": jm.positive, "rho": UNIT_INTERVAL})
