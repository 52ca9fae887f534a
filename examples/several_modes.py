"""Two modes in five dimensions: a narrow one with 80% of the mass, and a wide one with 20%.

Started in the wide mode, HMC never leaves it, and no diagnostic can tell. Tempering finds both.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm


def mixture(weights, centres, sds):
    """The log-density of a mixture of round Gaussians."""
    weights, centres, sds = (np.asarray(x, np.float32) for x in (weights, centres, sds))

    def logdensity(x):
        components = stats.norm.logpdf(x, centres, sds[:, None]).sum(1)
        return jax.nn.logsumexp(jnp.log(weights) + components)

    return logdensity


logdensity = mixture(weights=[0.8, 0.2], centres=[[-3.0] * 5, [5.0] * 5], sds=[0.5, 1.5])


def main(seed=0):
    def keep(x):
        return {"x": x, "in narrow mode": x.mean() < 0}

    start = np.full(5, 5.0)
    sampler = jm.Tempered(jm.Metropolis())
    return jm.sample(jax.random.key(seed), logdensity, start, sampler, keep=keep)


if __name__ == "__main__":
    print(main().summary())
