"""Restore a noisy image of three grey levels, with a Potts prior that is written out by hand."""

import jax
import numpy as np

import jmcmc as jm

NOISE, COUPLING = 0.6, 1.0
rows, columns = np.mgrid[:64, :64]
image = (np.hypot(rows - 26, columns - 26) < 18).astype(int) + ((rows > 30) & (columns > 22))
noisy = image + NOISE * np.random.default_rng(0).normal(size=image.shape)
rounded = np.clip(np.round(noisy), 0, 2).astype(int)


def logdensity(x):
    alike = (x[1:] == x[:-1]).sum() + (x[:, 1:] == x[:, :-1]).sum()
    return COUPLING * alike - ((noisy - x) ** 2).sum() / (2 * NOISE**2)


def main():
    # The trace shows that a pixel reads only its neighbours, so half are redrawn at a time.
    return jm.sample(jax.random.key(0), logdensity, rounded, support=jm.integer(0, 2), thin=2)


if __name__ == "__main__":
    restored = np.round(main().mean)
    print(f"{(rounded != image).mean():.1%} of the pixels were wrong.")
    print(f"{(restored != image).mean():.1%} are now.")
