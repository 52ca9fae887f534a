"""A tuned kernel in your own `scan` and `vmap`. The target is Gamma(3, 1)."""

import jax
import jax.numpy as jnp

import jmcmc as jm


def logdensity(x):
    return 2 * jnp.log(x) - x


def main(chains=256, steps=1000):
    warmup_key, key = jax.random.split(jax.random.key(0))
    kernel, states = jm.warmup(
        warmup_key, logdensity, 1.0, jm.Metropolis(), support=jm.positive, chains=chains
    )

    def run_chain(key, state):
        def step(state, key):
            state = kernel(key, state)
            return state, (state.position, state.info.accepted)

        return jax.lax.scan(step, state, jax.random.split(key, steps))[1]

    return jax.jit(jax.vmap(run_chain))(jax.random.split(key, chains), states)


if __name__ == "__main__":
    draws, accepted = main()
    print(f"mean {draws.mean():.3f} ± {jm.diagnostics.mcse(draws):.3f}")
    print(f"R-hat {jm.diagnostics.rhat(draws):.3f}, acceptance {accepted.mean():.2f}")
