"""A mixture of two Gaussians in the plane, by Metropolis-Hastings with a lopsided proposal."""

import jax
import jax.numpy as jnp
from jax.scipy import stats

import jmcmc as jm

weights = jnp.array([0.3, 0.7])
centres = jnp.array([[-2.0, 0.0], [2.0, 1.5]])
sds = jnp.array([[0.6], [1.0]])


def logdensity(x):
    return jax.nn.logsumexp(stats.norm.logpdf(x, centres, sds).sum(1), b=weights)


# Proposals are drawn halfway to the origin, which helps them cross between the components.
def propose(key, x):
    return x / 2 + 2 * jax.random.normal(key, (2,))


def log_q(to, given):
    return stats.norm.logpdf(to, given / 2, 2).sum()


def main():
    sampler = jm.MetropolisHastings(propose, log_q)
    return jm.sample(jax.random.key(0), logdensity, [0.0, 0.0], sampler, chains=8, draws=5000)


if __name__ == "__main__":
    print(main().summary())
    print("The exact mean is", weights @ centres)
