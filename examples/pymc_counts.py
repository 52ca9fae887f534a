"""A PyMC model, sampled through its JAX log-density. Needs PyMC, which turns on float64 in JAX."""

import jax
import numpy as np
import pymc as pm
from pymc.sampling.jax import get_jaxified_graph

import jmcmc as jm

counts = np.array([3, 0, 2, 5, 1, 1, 4, 2])


def as_jax(model, outputs):
    """PyMC's `outputs` as a function of a dict of its unconstrained variables."""
    graph = get_jaxified_graph(inputs=model.value_vars, outputs=outputs)
    return lambda position: graph(*(position[var.name] for var in model.value_vars))


def main():
    with pm.Model() as model:
        rate = pm.Gamma("rate", alpha=2, beta=1)
        pm.Deterministic("chance_of_none", pm.math.exp(-rate))
        pm.Poisson("counts", rate, observed=counts)

    # PyMC's density is over unconstrained variables, Jacobians included, so it needs no support.
    logp, values = as_jax(model, [model.logp()]), as_jax(model, model.unobserved_value_vars)
    names = [var.name for var in model.unobserved_value_vars]
    return jm.sample(
        jax.random.key(0),
        lambda position: logp(position)[0],
        model.initial_point(),
        keep=lambda position: dict(zip(names, values(position), strict=True)),
    )


if __name__ == "__main__":
    print(main().summary())
