"""Failure rates of ten pumps, by Metropolis-within-Gibbs.

The data are from Gaver and O'Muircheartaigh (1987). Pump i fails Poisson(rate_i * hours_i) times,
and the rates share a Gamma(alpha, beta) prior. The rates and beta have conjugate conditionals.
"""

import jax
import jax.numpy as jnp
from jax.scipy import stats

import jmcmc as jm

hours = jnp.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])  # in thousands
failures = jnp.array([5.0, 1, 5, 14, 3, 19, 1, 1, 4, 22])


def logdensity(p):
    return (
        stats.expon.logpdf(p["alpha"])
        + stats.gamma.logpdf(p["beta"], 0.1)
        + stats.gamma.logpdf(p["rates"], p["alpha"], scale=1 / p["beta"]).sum()
        + stats.poisson.logpmf(failures, p["rates"] * hours).sum()
    )


def draw_rates(key, p):
    return jax.random.gamma(key, p["alpha"] + failures) / (p["beta"] + hours)


def draw_beta(key, p):
    return jax.random.gamma(key, 0.1 + len(hours) * p["alpha"]) / (1 + p["rates"].sum())


init = {"alpha": 1.0, "beta": 1.0, "rates": [1.0] * 10}
support = jm.positive
sampler = jm.Gibbs(
    {
        "rates": jm.Conditional(draw_rates),
        "beta": jm.Conditional(draw_beta),
        "alpha": jm.Metropolis(),
    }
)


def main():
    return jm.sample(jax.random.key(0), logdensity, init, sampler, support=support, draws=5000)


if __name__ == "__main__":
    print(main().summary())
