"""The batch reactor again, as most process models come: NumPy and SciPy, with no gradient.

Each log-density is a call to `solve_ivp`, so what matters is how much is learned from each.
"""

import math

import jax
import numpy as np
from scipy.integrate import solve_ivp

import jmcmc as jm

if __package__:
    from examples.batch_reactor import GAS_CONSTANT, draw_prior, readings, support, times
else:
    from batch_reactor import GAS_CONSTANT, draw_prior, readings, support, times


def reactor_model(times, readings, method="LSODA"):
    """The log-density as a closure, so that workers get all that it needs, and nothing of JAX."""

    def logdensity(p):
        log_a, energy, k2, noise = (float(p[name]) for name in ("log_a", "energy", "k2", "noise"))

        def rates(time, amounts):
            formed = amounts[0] * math.exp(log_a - energy / (GAS_CONSTANT * (320 + time / 120)))
            return -formed, formed - k2 * amounts[1]

        start = p["feed"], 0.0
        path = solve_ivp(rates, times[[0, -1]], start, method, times, rtol=1e-6, atol=1e-9)
        if not path.success:
            return -math.inf
        prior = -((log_a - math.log(1e6)) ** 2) / 18 - math.log(k2) - (noise / 0.1) ** 2 / 2
        misfit = ((readings - path.y.T) ** 2).sum() / (2 * noise**2)
        return prior - misfit - readings.size * math.log(noise)

    return logdensity


logdensity = reactor_model(times, np.asarray(readings, float))


def main(seed=0, workers=None):
    box = jm.blackbox(logdensity, workers)
    return jm.sample(jax.random.key(seed), box, draw_prior, support=support), box.calls


if __name__ == "__main__":
    result, calls = main()
    print(result.summary())
    print(f"{calls:,} calls to the simulator, warm-up included.")
