"""A Bayesian neural network, whose position is an Equinox module."""

import equinox as eqx
import jax
import numpy as np
from jax.scipy import stats

import jmcmc as jm

NOISE = 0.3
inputs = np.linspace(-2, 2, 30)
outputs = np.sin(1.5 * inputs) + NOISE * np.random.default_rng(0).normal(size=len(inputs))
grid = np.array([-1.0, 0.0, 1.0, 5.0])


def make_network(key):
    return eqx.nn.MLP("scalar", "scalar", width_size=8, depth=1, activation=jax.nn.tanh, key=key)


def main():
    # A position holds only numbers, so the activation functions are set aside.
    _, rest = eqx.partition(make_network(jax.random.key(0)), eqx.is_array)

    def predict(weights, x):
        return jax.vmap(eqx.combine(weights, rest))(x)

    def logdensity(weights):
        prior = sum(stats.norm.logpdf(leaf).sum() for leaf in jax.tree.leaves(weights))
        return prior + stats.norm.logpdf(outputs, predict(weights, inputs), NOISE).sum()

    # Hidden units can swap places, so chains need agree only on what the network predicts.
    return jm.sample(
        jax.random.key(1),
        logdensity,
        lambda key: eqx.filter(make_network(key), eqx.is_array),
        keep=lambda weights: {"prediction": predict(weights, grid)},
    )


if __name__ == "__main__":
    print(main().summary())
