"""How much does the batch reactor's predicted yield depend on the prior for log A?

One run gives the derivatives in the prior's mean and sd, each with its error bar.
Run it from the repository's root: python -m examples.reactor_sensitivity
"""

import functools
import math

import jax

import jmcmc as jm
from examples import batch_reactor

PRIOR = {"prior_log_a_mean": math.log(1e6), "prior_log_a_sd": 3.0}


def final_yield(p):
    """B at the last reading, as a percentage of the feed."""
    return 100 * batch_reactor.concentrations(p)[-1, 1] / p["feed"]


def predicted_yield(prior, key):
    return jm.expectation(
        key,
        final_yield,
        functools.partial(batch_reactor.logdensity, **prior),
        batch_reactor.draw_prior,
        jm.Metropolis(),
        support=batch_reactor.support,
        chains=16,
        thin=30,
        transport=True,  # The yield is smooth, so the draws may move with the prior.
    )


def main(seed=0):
    key = jax.random.key(seed)
    return jm.derivative(predicted_yield)(PRIOR, key)


if __name__ == "__main__":
    slopes = main()
    for name in PRIOR:
        print(f"d yield / d {name} = {slopes.value[name]:.5f} ± {slopes.stderr[name]:.5f} points")
