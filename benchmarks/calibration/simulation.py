"""Simulation-based calibration (Talts et al. 2018) of a default `jm.sample` call.

Draw parameters from the prior and data from them, and sample the posterior. If that is right, the
parameters' ranks among the draws are uniform. So is the rank of their log-likelihood, which also
exposes a sampler that ignores the data (Modrák et al. 2023).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy.stats import binom

import jmcmc as jm
from benchmarks.models import Position

# A rank is among this many draws, which are far enough apart to be independent.
RANKED = 100
_RUNS, _RUNS_WITH_A_BUG = 1000, 300


class Simulator(NamedTuple):
    """A model that can be run forwards. `scale` names a positive leaf."""

    simulate: Callable[[np.random.Generator], tuple[Position, np.ndarray]]
    log_prior: Callable[[Position], jax.Array]
    log_likelihood: Callable[[Position, Any], jax.Array]
    init: Position
    support: dict[str, Any]
    scale: str


class Bug(NamedTuple):
    """A planted fault: whether the likelihood, and `scale`'s log Jacobian, are left out."""

    likelihood: bool = False
    jacobian: bool = False


NO_BUG = Bug()
BUGS = {"a Jacobian dropped": Bug(jacobian=True), "the data ignored": Bug(likelihood=True)}


def survival(size: int = 6) -> Simulator:
    """A few Weibull lifetimes, of around 50, with one covariate."""
    dose = np.linspace(0, 2, size)

    def simulate(rng: np.random.Generator) -> tuple[Position, np.ndarray]:
        p = {"shape": rng.gamma(4, 0.5), "life": rng.gamma(2, 25), "effect": rng.normal(0.5, 0.3)}
        return p, np.log(p["life"] * rng.weibull(p["shape"], size)) - p["effect"] * dose

    def log_prior(p: Position) -> jax.Array:
        return (
            stats.gamma.logpdf(p["shape"], 4, scale=0.5)
            + stats.gamma.logpdf(p["life"], 2, scale=25)
            + stats.norm.logpdf(p["effect"], 0.5, 0.3)
        )

    def log_likelihood(p: Position, log_times: Any) -> jax.Array:
        z = p["shape"] * (log_times - jnp.log(p["life"]) + p["effect"] * dose)
        return (jnp.log(p["shape"]) + z - jnp.exp(z)).sum()

    init = {"shape": 1.0, "life": 10.0, "effect": 0.0}
    support = {"shape": jm.positive, "life": jm.positive}
    return Simulator(simulate, log_prior, log_likelihood, init, support, "shape")


def hierarchy(groups: int = 6) -> Simulator:
    """A Poisson count for each group, with non-centred log rates."""

    def log_rates(p: Position) -> Any:
        return p["mu"] + p["tau"] * p["z"]

    def simulate(rng: np.random.Generator) -> tuple[Position, np.ndarray]:
        p = {"mu": rng.normal(1, 0.5), "tau": rng.gamma(2, 0.25), "z": rng.normal(size=groups)}
        return p, rng.poisson(np.exp(log_rates(p))).astype(float)

    def log_prior(p: Position) -> jax.Array:
        prior = stats.norm.logpdf(p["mu"], 1, 0.5) + stats.gamma.logpdf(p["tau"], 2, scale=0.25)
        return prior + stats.norm.logpdf(p["z"]).sum()

    def log_likelihood(p: Position, counts: Any) -> jax.Array:
        return (counts * log_rates(p) - jnp.exp(log_rates(p))).sum()

    init = {"mu": 0.0, "tau": 1.0, "z": np.zeros(groups)}
    return Simulator(simulate, log_prior, log_likelihood, init, {"tau": jm.positive}, "tau")


def centred_hierarchy(groups: int = 6) -> Simulator:
    """The same counts, with centred log rates."""

    def simulate(rng: np.random.Generator) -> tuple[Position, np.ndarray]:
        mu, tau = rng.normal(1, 0.5), rng.gamma(2, 0.25)
        p = {"mu": mu, "tau": tau, "theta": rng.normal(mu, tau, groups)}
        return p, rng.poisson(np.exp(p["theta"])).astype(float)

    def log_prior(p: Position) -> jax.Array:
        prior = stats.norm.logpdf(p["mu"], 1, 0.5) + stats.gamma.logpdf(p["tau"], 2, scale=0.25)
        return prior + stats.norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()

    def log_likelihood(p: Position, counts: Any) -> jax.Array:
        return (counts * p["theta"] - jnp.exp(p["theta"])).sum()

    init = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(groups)}
    return Simulator(simulate, log_prior, log_likelihood, init, {"tau": jm.positive}, "tau")


def change_point(size: int = 12) -> Simulator:
    """Poisson counts whose rate changes at an unknown time."""
    times = np.arange(size)

    def simulate(rng: np.random.Generator) -> tuple[Position, np.ndarray]:
        p = {"change": rng.integers(1, size), "rates": rng.gamma(2, 1, 2)}
        return p, rng.poisson(np.where(times < p["change"], *p["rates"])).astype(float)

    def log_prior(p: Position) -> jax.Array:
        return stats.gamma.logpdf(p["rates"], 2).sum()

    def log_likelihood(p: Position, counts: Any) -> jax.Array:
        rates = jnp.where(times < p["change"], *p["rates"])
        return (counts * jnp.log(rates) - rates).sum()

    init = {"change": 1, "rates": np.ones(2)}
    support = {"change": jm.integer(1, size - 1), "rates": jm.positive}
    return Simulator(simulate, log_prior, log_likelihood, init, support, "rates")


SIMULATORS = {
    "survival": survival,
    "hierarchy": hierarchy,
    "centred hierarchy": centred_hierarchy,
    "change point": change_point,
}


class Ranks(NamedTuple):
    """Each run's rank of each quantity, from 0 to `RANKED`, and whether the run was `ok`."""

    parameters: np.ndarray
    likelihood: np.ndarray
    ok: np.ndarray


def study(name: str, scale: float, seed: int) -> dict[str, Ranks]:
    """One of `SIMULATORS` as it is, under the label `""`, and with each of `BUGS`."""
    model = SIMULATORS[name]()
    found = {"": ranks(model, math.ceil(_RUNS * scale), seed)}
    for label, bug in BUGS.items():
        found[label] = ranks(model, math.ceil(_RUNS_WITH_A_BUG * scale), seed + 1, bug)
    return found


def ranks(model: Simulator, runs: int, seed: int, bug: Bug = NO_BUG) -> Ranks:
    """Runs that are not `ok` count too: leaving them out would bias the ranks."""
    rng = np.random.default_rng(seed)
    faults = np.array(bug)  # As data, so that one program serves with and without them.

    @jax.jit
    def less_the_truth(draws: Position, truth: Position, data: Any) -> jax.Array:
        def quantities(p: Position) -> jax.Array:
            return jnp.hstack([*jax.tree.leaves(p), model.log_likelihood(p, data)])

        thinned = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), draws)
        thinned = jax.tree.map(lambda x: x[:: len(x) // RANKED], thinned)
        return jax.vmap(quantities)(thinned) - quantities(truth)

    def one_run() -> tuple[np.ndarray, bool]:
        truth, data = model.simulate(rng)

        def logdensity(p: Position) -> jax.Array:
            blind, unscaled = jnp.asarray(faults)
            seen = jax.tree.map(lambda fixed, x: jnp.where(blind, fixed, x), model.init, p)
            lost = unscaled * jnp.log(p[model.scale]).sum()
            return model.log_prior(p) + model.log_likelihood(seen, data) - lost

        key = jax.random.key(rng.integers(2**31))
        result = jm.sample(key, logdensity, model.init, support=model.support)
        gaps = np.asarray(less_the_truth(result.draws, truth, data))
        ties = rng.integers((gaps == 0).sum(0), endpoint=True)
        return (gaps < 0).sum(0) + ties, result.ok

    found, ok = map(np.array, zip(*(one_run() for _ in range(runs)), strict=True))
    return Ranks(found[:, :-1], found[:, -1:], ok)


def p_value(ranks: np.ndarray, trials: int = 10_000) -> float:
    """Whether every column of `ranks` is uniform. The least it can be is `columns / (trials + 1)`.

    The statistic is the least likely point of the empirical distribution function (Säilynoja,
    Bürkner and Vehtari 2022). Its null law is simulated, and Bonferroni's bound joins the columns.
    """
    runs, columns = ranks.shape
    law = binom(runs, np.arange(1, RANKED + 1) / (RANKED + 1))
    possible = np.arange(runs + 1)[:, None]
    tails = np.minimum(law.cdf(possible), law.sf(possible - 1))

    def least_likely(histograms: np.ndarray) -> np.ndarray:
        return tails[histograms.cumsum(1)[:, :-1], np.arange(RANKED)].min(1)

    uniform = np.full(RANKED + 1, 1 / (RANKED + 1))
    null = least_likely(np.random.default_rng(0).multinomial(runs, uniform, trials))
    seen = least_likely(np.array([np.bincount(x, minlength=RANKED + 1) for x in ranks.T]))
    return min(columns * (1 + (null <= seen.min()).sum()) / (1 + trials), 1.0)
