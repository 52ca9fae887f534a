"""Fit an energy-based model, whose energy is a small neural network, by maximum likelihood.

The likelihood needs log Z, and its gradient needs only draws from the model. The chains persist
from one step to the next, so warm-up is paid for once.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc as jm

WIDTH, STEPS = 32, 600
noise = np.random.default_rng(0).normal(size=(2, 2000))
data = np.stack([noise[0], noise[0] ** 2 / 2 - 0.5 + 0.4 * noise[1]], 1)  # A banana.


def energy(weights, x):
    hidden = jax.nn.silu(weights["first"] @ x + weights["bias"])
    # The network grows at most linearly, so the quadratic term keeps Z finite.
    return weights["last"] @ hidden + x @ x / 8


def log_z(weights, key, init, **options):
    return jm.relative_log_normalizer(key, lambda x: -energy(weights, x), init, **options)


def loss(weights, key, chains):
    chains = log_z(weights, key, chains, draws=8)
    return jax.vmap(energy, (None, 0))(weights, data).mean() + chains.value, chains


def log_likelihood(weights):
    """Per data point. In two dimensions, Z can be had from a grid."""
    axis = np.linspace(-8, 8, 161)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    energies = jax.vmap(energy, (None, 0))
    exact_log_z = jax.nn.logsumexp(-energies(weights, grid)) + 2 * np.log(axis[1] - axis[0])
    return -energies(weights, data).mean() - exact_log_z


def main(seed=0):
    random = np.random.default_rng(seed)
    first, bias = random.normal(size=(WIDTH, 2)), random.normal(size=WIDTH)
    weights = jax.tree.map(jnp.asarray, {"first": first, "bias": bias, "last": np.zeros(WIDTH)})
    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))

    def step(carry, key):
        weights, moments, chains = carry
        gradient, chains = jax.grad(loss, has_aux=True)(weights, key, chains)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(weights, updates), moments, chains), None

    keys = jax.random.split(jax.random.key(seed), 1 + STEPS)
    # The model will grow much narrower than it starts, so the step size is not left to warm-up.
    chains = log_z(weights, keys[0], np.zeros(2), sampler=jm.HMC(0.2, 12), chains=64)
    (weights, _, _), _ = jax.lax.scan(step, (weights, optimiser.init(weights), chains), keys[1:])
    return {
        "network": float(jax.jit(log_likelihood)(weights)),
        "best Gaussian": -1 - np.log(2 * np.pi) - np.linalg.slogdet(np.cov(data.T))[1] / 2,
        "truth": -(noise**2).sum(0).mean() / 2 - np.log(2 * np.pi * 0.4),
    }


if __name__ == "__main__":
    for model, value in main().items():
        print(f"Log-likelihood per point, {model}: {value:.3f}")
