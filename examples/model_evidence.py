"""Which degree of polynomial do the data support? Compare the models' log evidence.

The regression is conjugate, so each estimate can be set beside the exact value.
"""

import jax
import numpy as np
from jax.scipy import stats

import jmcmc as jm

NOISE, PRIOR_SD, MOST_TERMS = 0.3, 2.0, 4
x = np.linspace(-1.0, 2.0, 25)
y = 0.5 - x + 0.8 * x**2 + np.random.default_rng(0).normal(0, NOISE, x.shape)


def design(degree):
    """Unused powers are zeroed, not dropped, so that all the models share one compilation."""
    return np.vander(x, MOST_TERMS, increasing=True) * (np.arange(MOST_TERMS) <= degree)


def draw_prior(key):
    return PRIOR_SD * jax.random.normal(key, (MOST_TERMS,))


def log_prior(weights):
    return stats.norm.logpdf(weights, 0, PRIOR_SD).sum()


def log_evidence(key, degree):
    def logdensity(weights):
        return log_prior(weights) + stats.norm.logpdf(y, design(degree) @ weights, NOISE).sum()

    reference = draw_prior, log_prior
    return jm.log_normalizer(key, logdensity, draw_prior, jm.Metropolis(), reference=reference)


def exact(degree):
    covariance = PRIOR_SD**2 * design(degree) @ design(degree).T + NOISE**2 * np.eye(len(x))
    return -(np.linalg.slogdet(2 * np.pi * covariance)[1] + y @ np.linalg.solve(covariance, y)) / 2


def main(seed=0):
    keys = jax.random.split(jax.random.key(seed), MOST_TERMS)
    return {degree: log_evidence(key, degree) for degree, key in enumerate(keys)}


if __name__ == "__main__":
    for degree, estimate in main().items():
        print(
            f"degree {degree}: log Z = {estimate.value:.3f} ± {estimate.stderr:.3f} "
            f"(exactly {exact(degree):.3f})"
        )
