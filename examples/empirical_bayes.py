"""Choose a prior's scale by maximising the evidence, for counts with random effects.

The evidence is the Z of prior times likelihood. So the log-density must keep every term that
depends on the scale, and that includes the prior's own normalising constant.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import stats

import jmcmc as jm

GROUPS, BASE_RATE, STEPS = 30, 5.0, 150
random = np.random.default_rng(0)
counts = random.poisson(BASE_RATE * np.exp(random.normal(0, 0.7, GROUPS)))


def log_evidence(log_scale, key, init, **options):
    def logdensity(effects):
        likelihood = counts * effects - BASE_RATE * jnp.exp(effects)
        return (likelihood + stats.norm.logpdf(effects, 0, jnp.exp(log_scale))).sum()

    return jm.relative_log_normalizer(key, logdensity, init, **options)


def loss(log_scale, key, chains):
    chains = log_evidence(log_scale, key, chains, draws=16)
    return -chains.value, chains


def main(seed=0):
    log_scale = jnp.log(jnp.float32(2))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, STEPS), b1=0.5)

    @jax.jit
    def step(log_scale, moments, key, chains):
        gradient, chains = jax.grad(loss, has_aux=True)(log_scale, key, chains)
        updates, moments = optimiser.update(gradient, moments)
        return optax.apply_updates(log_scale, updates), moments, chains

    first_key, *keys = jax.random.split(jax.random.key(seed), 1 + STEPS)
    chains = log_evidence(log_scale, first_key, np.zeros(GROUPS), chains=32)
    moments = optimiser.init(log_scale)
    for key in keys:
        log_scale, moments, chains = step(log_scale, moments, key, chains)
    return float(jnp.exp(log_scale))


if __name__ == "__main__":
    print(f"The evidence is greatest at a prior scale of {main():.3f}")
