"""The rate and capacity of logistic growth, from noisy counts, with Diffrax solving the ODE.

The counts are simulated, with rate 0.8 and capacity 40.
"""

import os

# Equinox otherwise reports errors through a callback, which the fused engine cannot run.
os.environ.setdefault("EQX_ON_ERROR", "nan")

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm

NOISE = 0.1
times = np.arange(1.0, 11.0)
log_counts = np.log([2.2, 4.4, 9.4, 15.6, 22.1, 31.4, 39.8, 41.4, 36.2, 34.8])


def logdensity(p):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, log_size, p: p["rate"] * (1 - jnp.exp(log_size) / p["capacity"])),
        diffrax.Tsit5(),
        t0=0.0,
        t1=times[-1],
        dt0=0.5,
        y0=0.0,
        args=p,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
        max_steps=64,
        # Warm-up tries absurd parameters. A failed solve must reject them, not raise.
        throw=False,
    )
    prior = stats.expon.logpdf(p["rate"]) + stats.expon.logpdf(p["capacity"], scale=100)
    likelihood = stats.norm.logpdf(log_counts, solution.ys, NOISE).sum()
    return jnp.where(diffrax.is_okay(solution.result), prior + likelihood, -jnp.inf)


def main():
    init = {"rate": 1.0, "capacity": 10.0}
    return jm.sample(jax.random.key(0), logdensity, init, support=jm.positive)


if __name__ == "__main__":
    print(main().summary())
