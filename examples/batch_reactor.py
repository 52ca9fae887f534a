"""Rate constants of a batch reactor, A -> B -> C, from noisy readings of A and B.

The first rate follows Arrhenius' law as the reactor warms, so its two parameters lie on a ridge
with correlation 0.9999, and the five parameters span nine orders of magnitude. `Metropolis()` is
told none of that.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm

GAS_CONSTANT = 8.314
times = np.linspace(0.0, 3600.0, 31)  # seconds
truth = {"log_a": math.log(2e6), "energy": 6e4, "k2": 3e-4, "feed": 0.93, "noise": 0.01}
support = {
    "energy": jm.interval(4e4, 9e4),
    "k2": jm.interval(1e-5, 1e-2),
    "feed": jm.interval(0.0, 1.0),
    "noise": jm.positive,
}


def concentrations(p):
    """A and B at each of `times`. With the rates held at mid-step, each step is solved exactly."""
    substeps = 4
    step = times[1] / substeps
    temperature = 320 + (np.arange(substeps * (len(times) - 1)) + 0.5) * step / 120
    formed = step * jnp.exp(p["log_a"] - p["energy"] / (GAS_CONSTANT * temperature))
    lost = step * p["k2"]
    gap = jnp.maximum(abs(formed - lost), 1e-12)
    passed_on = formed * jnp.exp(-jnp.minimum(formed, lost)) * -jnp.expm1(-gap) / gap

    def react(amounts, factors):
        (a, b), (a_kept, a_to_b) = amounts, factors
        amounts = a * a_kept, b * jnp.exp(-lost) + a * a_to_b
        return amounts, jnp.stack(amounts)

    start = jnp.stack([p["feed"], 0.0])
    _, path = jax.lax.scan(react, tuple(start), (jnp.exp(-formed), passed_on))
    return jnp.vstack([start, path[substeps - 1 :: substeps]])


readings = jax.jit(concentrations)(truth)
readings += np.random.default_rng(0).normal(0, truth["noise"], readings.shape)


def logdensity(p, prior_log_a_mean=math.log(1e6), prior_log_a_sd=3.0):  # noqa: B008
    return (
        stats.norm.logpdf(p["log_a"], prior_log_a_mean, prior_log_a_sd)
        - jnp.log(p["k2"])  # Log-uniform. The energy and the feed are uniform on their supports.
        + stats.norm.logpdf(p["noise"], 0, 0.1)
        + stats.norm.logpdf(readings, concentrations(p), p["noise"]).sum()
    )


def draw_prior(key):
    normal_key, uniform_key = jax.random.split(key)
    z = jax.random.normal(normal_key, (2,))
    u = jax.random.uniform(uniform_key, (3,), minval=1e-6, maxval=1 - 1e-6)  # Supports are open.
    return {
        "log_a": math.log(1e6) + 3 * z[0],
        "energy": 4e4 + 5e4 * u[0],
        "k2": 1e-5 * 1e3 ** u[1],
        "feed": u[2],
        "noise": 0.1 * abs(z[1]),
    }


def main(seed=0):
    key = jax.random.key(seed)
    return jm.sample(
        key, logdensity, draw_prior, jm.Metropolis(), support=support, chains=16, thin=30
    )


if __name__ == "__main__":
    print(main().summary())
