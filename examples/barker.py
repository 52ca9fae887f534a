"""A whole sampler in one file: Barker's proposal (Livingstone and Zanella 2022), with tuning."""

import jax
import jax.numpy as jnp

import jmcmc as jm


class Barker(jm.Unconstrained):
    """A Gaussian step in each coordinate, whose sign is more likely to be uphill."""

    scale: float | None = None
    tuning: bool = jm.static(False)

    def step(self, key, target, state):
        @jax.grad
        def slope(z):
            point = target.point(z, state.position)
            return point.logdensity + point.log_jacobian

        size_key, sign_key, accept_key = jax.random.split(key, 3)
        z = self.coordinates(state)
        size, here = self.scale * jax.random.normal(size_key, z.shape, z.dtype), slope(z)
        jump = jnp.where(jax.random.bernoulli(sign_key, jax.nn.sigmoid(size * here)), size, -size)
        back, forth = jax.nn.log_sigmoid(-jump * slope(z + jump)), jax.nn.log_sigmoid(jump * here)
        return self.offer(accept_key, target, state, z + jump, (back - forth).sum())

    # The rest tunes `scale` if it is left out. A chain's notes are the log of its own multiple.
    def missing(self):
        return ["Barker's scale"] if self.scale is None else []

    def begin_tuning(self, target, position):
        return self.replace(scale=jnp.float32(1), tuning=True) if self.missing() else self

    def notes(self, target, state):
        return jnp.float32(0) if self.tuning else None

    def explore(self, key, target, state, notes, window):
        if not self.tuning:
            return self.step(key, target, state), notes
        state = self.replace(scale=self.scale * jnp.exp(notes)).step(key, target, state)
        return state, notes + 0.1 * (state.info.acceptance - 0.55)

    def pool(self, notes, history, window):
        if not self.tuning:
            return self, notes
        return self.replace(scale=self.scale * jnp.exp(notes.mean())), notes - notes.mean()

    def end_tuning(self):
        return self.replace(tuning=False)


def main():
    def logdensity(x):  # Gamma(3), with mean 3
        return 2 * jnp.log(x) - x

    return jm.sample(jax.random.key(0), logdensity, 1.0, Barker(), support=jm.positive)


if __name__ == "__main__":
    print(main().summary())
