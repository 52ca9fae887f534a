"""Recover the couplings of a spin glass from its samples, by maximum likelihood.

The spins are discrete, so there is no path to differentiate. The gradient of log Z needs none.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jmcmc as jm

SPINS, SAMPLES, STEPS = 8, 20_000, 300
first, second = np.triu_indices(SPINS, 1)
random = np.random.default_rng(0)
truth = random.normal(0, 0.3, len(first))

# Eight spins are few enough to draw the data exactly.
states = np.array(list(itertools.product([-1, 1], repeat=SPINS)))
products = states[:, first] * states[:, second]
weights = np.exp(products @ truth)
correlations = products[random.choice(len(states), SAMPLES, p=weights / weights.sum())].mean(0)


def log_z(couplings, key, init, **options):
    def logdensity(spins):
        return (couplings * spins[first] * spins[second]).sum()

    support = jm.discrete([-1, 1])
    return jm.relative_log_normalizer(key, logdensity, init, support=support, **options)


def loss(couplings, key, chains):
    chains = log_z(couplings, key, chains, draws=16)
    return chains.value - couplings @ correlations, chains


def main(seed=0):
    couplings = jnp.zeros(len(truth))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, STEPS))

    def step(carry, key):
        couplings, moments, chains = carry
        gradient, chains = jax.grad(loss, has_aux=True)(couplings, key, chains)
        updates, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(couplings, updates), moments, chains), None

    keys = jax.random.split(jax.random.key(seed), 1 + STEPS)
    chains = log_z(couplings, keys[0], np.ones(SPINS, int), chains=64)
    (couplings, _, _), _ = jax.lax.scan(
        step, (couplings, optimiser.init(couplings), chains), keys[1:]
    )
    return np.asarray(couplings)


if __name__ == "__main__":
    error = abs(main() - truth).max()
    print(f"{len(truth)} couplings of sd {truth.std():.2f}, all recovered to within {error:.3f}")
