"""Tune a random walk's step sizes by gradient descent, through the kernel itself.

Here plain autodiff is right, so the kernel is made with `pathwise=True`: from a fixed start, the
chance of acceptance is a continuous function of the step sizes. The objective is that chance times
the squared geometric mean of the step sizes, which stands for the distance that a step covers.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc as jm

SDS = np.array([0.1, 0.5, 2.0, 10.0])
CHAINS, STEPS = 512, 500


def logdensity(x):
    return -((x / SDS) ** 2).sum() / 2


def loss(log_scale, key, positions):
    kernel = jm.kernel(logdensity, jm.Metropolis(jnp.exp(log_scale)), pathwise=True)
    states = jax.vmap(kernel)(jax.random.split(key, CHAINS), jax.vmap(kernel.init)(positions))
    return -jnp.log(states.info.acceptance.mean()) - 2 * log_scale.mean(), states


def main(seed=0):
    log_scale = jnp.full(len(SDS), np.log(0.1), np.float32)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))

    def step(carry, key):
        log_scale, moments, positions = carry
        gradient, states = jax.grad(loss, has_aux=True)(log_scale, key, positions)
        updates, moments = optimiser.update(gradient, moments)
        carry = optax.apply_updates(log_scale, updates), moments, states.position
        return carry, states.info.acceptance.mean()

    start = log_scale, optimiser.init(log_scale), jnp.zeros((CHAINS, len(SDS)))
    keys = jax.random.split(jax.random.key(seed), STEPS)
    (log_scale, _, _), acceptance = jax.lax.scan(step, start, keys)
    return np.exp(log_scale), float(acceptance[-50:].mean())


if __name__ == "__main__":
    scale, acceptance = main()
    print(f"Step sizes, in sds: {np.round(scale / SDS, 2)}. Acceptance: {acceptance:.2f}")
