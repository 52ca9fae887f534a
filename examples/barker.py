"""A whole sampler in one file: Barker's proposal (Livingstone and Zanella 2022), with tuning."""

import jax
import jax.numpy as jnp

import jmcmc as jm


class Barker(jm.Unconstrained):
    """A Gaussian step in each coordinate, whose sign is more likely to be uphill."""

    scale: float | None = None

    def step(self, key, target, state):
        @jax.grad
        def gradient(z):
            point = target.point(z, state.position)
            return point.logdensity + point.log_jacobian

        size_key, sign_key, accept_key = jax.random.split(key, 3)
        z = self.coordinates(state)
        size, here = self.scale * jax.random.normal(size_key, z.shape, z.dtype), gradient(z)
        jump = jnp.where(jax.random.bernoulli(sign_key, jax.nn.sigmoid(size * here)), size, -size)
        back, forth = (
            jax.nn.log_sigmoid(-jump * gradient(z + jump)),
            jax.nn.log_sigmoid(jump * here),
        )
        return self.offer(accept_key, target, state, z + jump, (back - forth).sum())

    def adapter(self):
        return jm.adaptation.StepSize("scale", target_accept=0.55)


def main():
    def logdensity(x):  # Gamma(3), with mean 3
        return 2 * jnp.log(x) - x

    return jm.sample(jax.random.key(0), logdensity, 1.0, Barker(), support=jm.positive)


if __name__ == "__main__":
    print(main().summary())
