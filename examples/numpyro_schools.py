"""The eight schools of Rubin (1981) as a NumPyro model, sampled here and handed to ArviZ."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer.reparam import LocScaleReparam

import jmcmc as jm

effects = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
errors = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


@numpyro.handlers.reparam(config={"theta": LocScaleReparam(centered=0)})
def model(errors, effects=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(errors)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("effects", dist.Normal(theta, errors), obs=effects)


def main():
    logdensity, init, support = jm.from_numpyro(model, errors, effects=effects)
    # The reparameterisation makes theta a deterministic site, which `sites` records.
    return jm.sample(jax.random.key(0), logdensity, init, support=support, keep=logdensity.sites)


if __name__ == "__main__":
    result = main()
    print(result.summary())
    tree = result.to_arviz(dims={"theta": ["school"]}, coords={"school": list("ABCDEFGH")})
    print(f"School A: {tree.posterior['theta'].sel(school='A').mean().item():.1f}")
