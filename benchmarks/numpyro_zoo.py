"""NumPyro models, written as its users write them. Six have reference draws in posteriordb."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam

from benchmarks import posteriordb


def flat(name: str, constraint: Any = constraints.real, shape: tuple[int, ...] = ()) -> Any:
    return sample(name, dist.ImproperUniform(constraint, (), shape))


@numpyro.handlers.reparam(config={"theta": LocScaleReparam(0)})
def eight_schools(data: dict) -> None:
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(data["y"])):
        theta = sample("theta", dist.Normal(mu, tau))
        sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def kidiq(data: dict) -> None:
    beta, sigma = flat("beta", shape=(2,)), sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(beta[0] + beta[1] * data["mom_iq"], sigma), obs=data["kid_score"])


def ark(data: dict) -> None:
    order, y = int(data["K"]), data["y"]
    lagged = np.stack([y[order - k : -k] for k in range(1, order + 1)], axis=1)
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(0, 10).expand([order]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(alpha + lagged @ beta, sigma), obs=y[order:])


def sblrc(data: dict) -> None:
    beta = sample("beta", dist.Normal(0, 10).expand([data["X"].shape[1]]))
    sigma = sample("sigma", dist.HalfNormal(10))
    sample("y", dist.Normal(data["X"] @ beta, sigma), obs=data["y"])


def mixture(data: dict) -> None:
    mu = flat("mu", constraints.ordered_vector, (2,))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2).expand([2]))
    theta = sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=data["y"])


def garch(data: dict) -> None:
    mu, alpha0 = flat("mu"), flat("alpha0", constraints.positive)
    alpha1 = flat("alpha1", constraints.unit_interval)
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1).mask(False))

    def step(variance: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(step, data["sigma1"] ** 2, data["y"])
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=data["y"])


def logistic(data: dict) -> None:
    beta = sample("beta", dist.StudentT(3, 0, 2.5).expand([data["X"].shape[1]]))
    sample("y", dist.Bernoulli(logits=data["X"] @ beta), obs=data["outcome"])


def varying_slopes(data: dict) -> None:
    """Counts in 40 groups, whose intercepts and slopes are correlated."""
    mean = sample("mean", dist.Normal(0, 2).expand([2]))
    scale = sample("scale", dist.Exponential(1).expand([2]))
    factor = sample("factor", dist.LKJCholesky(2, 2))
    z = sample("z", dist.Normal().expand([len(np.unique(data["group"])), 2]))
    intercept, slope = (mean + scale * (z @ factor.T))[data["group"]].T
    sample("y", dist.Poisson(jnp.exp(intercept + slope * data["X"][:, 1])), obs=data["count"])


def simulated() -> dict:
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(600), rng.normal(size=(600, 14)) + 0.7 * rng.normal(size=(600, 1))]
    group = np.arange(600) % 40
    intercept, slope = rng.multivariate_normal([0.5, 0.2], [[0.3, 0.06], [0.06, 0.05]], 40)[group].T
    outcome = rng.logistic(size=600) < x @ rng.normal(0, 0.5, 15)
    count = rng.poisson(np.exp(intercept + slope * x[:, 1]))
    return {"X": x, "outcome": outcome.astype(int), "group": group, "count": count}


MODELS: dict[str, Callable[[dict], None]] = {
    "eight_schools": eight_schools,
    "kidiq": kidiq,
    "arK": ark,
    "sblrc": sblrc,
    "mixture": mixture,
    "garch": garch,
    "logistic": logistic,
    "varying_slopes": varying_slopes,
}


def data_of(name: str) -> dict:
    return posteriordb.dataset(name) if name in posteriordb.FULL_NAMES else simulated()
