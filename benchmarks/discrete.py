"""`Enumerate`'s rounds against one entry at a time: `python -m benchmarks.discrete`."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jmcmc as jm

Density = Callable[[jax.Array], jax.Array]


def models(side: int) -> Iterator[tuple[str, Density]]:
    """Each has `side` squared entries with three values."""
    rng, size = np.random.default_rng(0), side**2
    y, means = jnp.asarray(rng.normal(size=size)), jnp.array([-1.0, 0.0, 1.5])
    edges = jnp.asarray(rng.integers(size, size=(2, 2 * size)))

    def labels(z: jax.Array) -> jax.Array:
        return stats.norm.logpdf(y, means[z]).sum()

    def lattice(z: jax.Array) -> jax.Array:
        x = z.reshape(side, side)
        return labels(z) + 0.5 * ((x[1:] == x[:-1]).sum() + (x[:, 1:] == x[:, :-1]).sum())

    yield "mixture labels", labels
    yield "Potts lattice", lattice
    yield "Potts graph", lambda z: labels(z) + 0.5 * (z[edges[0]] == z[edges[1]]).sum()


def entangled(logdensity: Density) -> Density:
    """The same density, in a form that shows no terms."""
    return lambda z: jnp.minimum(logdensity(z), 1e30)


def seconds_a_step(logdensity: Density, size: int, steps: int) -> float:
    options: dict[str, Any] = {"support": jm.integer(0, 2), "keep": jnp.mean, "warmup": 0}
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = jm.sample(
            jax.random.key(0), logdensity, np.zeros(size, int), draws=steps, **options
        )
        jax.block_until_ready(result.mean)
        times.append(time.perf_counter() - start)
    return min(times) / steps


def main() -> None:
    warnings.simplefilter("ignore", jm.SamplingWarning)
    print("| ms a step | 4,096 entries, in turn | in rounds | 65,536 entries, in rounds |")
    print("|---|---|---|---|")
    for (name, small), (_, large) in zip(models(64), models(256), strict=True):
        runs = (entangled(small), 64**2, 4), (small, 64**2, 200), (large, 256**2, 12)
        print(f"| {name} |", *(f"{1e3 * seconds_a_step(*run):.3g} |" for run in runs), flush=True)


if __name__ == "__main__":
    main()
