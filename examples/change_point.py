"""When did a rate of events change? A discrete block beside a continuous one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm

days = np.arange(80)
counts = np.random.default_rng(1).poisson(np.where(days < 30, 3.2, 1.3))


def logdensity(p):
    rate = jnp.where(days < p["day"], p["rates"][0], p["rates"][1])
    return stats.gamma.logpdf(p["rates"], 2.0).sum() + stats.poisson.logpmf(counts, rate).sum()


def main():
    return jm.sample(
        jax.random.key(0),
        logdensity,
        {"day": 40, "rates": [1.0, 1.0]},
        jm.Gibbs({"day": jm.Enumerate(), "rates": jm.Slice()}),
        support={"day": jm.integer(1, 79), "rates": jm.positive},
        draws=2000,
    )


if __name__ == "__main__":
    print(main().summary())
