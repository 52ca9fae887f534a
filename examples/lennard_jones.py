"""A Lennard-Jones fluid at constant volume and temperature, in reduced units.

Each move displaces one particle and looks only at that particle's pairs. The potential is cut at
3 sigma, unshifted, with tail corrections, as in NIST's reference simulations.

`python examples/lennard_jones.py FILE` also draws its structure.
"""

import math
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm


@dataclass(frozen=True)
class Fluid:
    temperature: float
    density: float
    particles: int = 500
    cutoff: float = 3.0

    def __post_init__(self):
        if self.box < 2 * self.cutoff:
            raise ValueError(f"The box, {self.box:.2f} wide, must hold two cutoffs: add particles.")

    @property
    def box(self):
        return (self.particles / self.density) ** (1 / 3)

    def inverse_sixth(self, x, i, place):
        """r**-6 from `place` to the nearest image of each particle but `i`, or 0 if cut off."""
        gaps = x - place
        gaps -= self.box * jnp.round(gaps * (1 / self.box))
        squares = (gaps**2).sum(-1)
        counted = (squares < self.cutoff**2) & (jnp.arange(len(x)) != i)
        return jnp.where(counted, 1 / squares**3, 0)

    def move(self, key, x, scale):
        """Displace a random particle: which, its new place, and the log acceptance ratio."""
        u = jax.random.uniform(key, (4,))
        i = (u[3] * len(x)).astype(int)
        place = (x[i] + scale * (2 * u[:3] - 1)) % self.box
        old, new = self.inverse_sixth(x, i, x[i]), self.inverse_sixth(x, i, place)
        rise = 4 * (new * (new - 1) - old * (old - 1)).sum()
        return i, place, -rise / self.temperature

    def measure(self, x):
        """The energy for each particle, and the pressure from the virial."""

        def sums(i):
            sixth = self.inverse_sixth(x, i, x[i])
            return (sixth**2).sum(), sixth.sum()

        # Each pair is counted from both ends. Past the cutoff the fluid is taken to be uniform.
        repulsion, attraction = (s.mean() / 2 for s in jax.vmap(sums)(jnp.arange(len(x))))
        repulsion += 2 * math.pi * self.density / (9 * self.cutoff**9)
        attraction += 2 * math.pi * self.density / (3 * self.cutoff**3)
        return {
            "energy": 4 * (repulsion - attraction),
            "pressure": self.density * (self.temperature + 16 * repulsion - 8 * attraction),
        }

    def start(self):
        """A simple cubic grid with its gaps spread evenly, which melts at once."""
        side = math.ceil(self.particles ** (1 / 3) - 1e-9)
        grid = np.indices((side,) * 3).reshape(3, -1).T * (self.box / side)
        return grid[np.arange(self.particles) * side**3 // self.particles]

    def sweep(self):
        """One attempt for each particle, on average, with a step that warm-up tunes."""
        displace = jm.RatioMetropolis(self.move, max_scale=self.box / 2)
        return jm.Cycle(displace, times=self.particles)


def simulate(key, fluid, replicas=8, warmup=1000, draws=400, thin=10):
    options = {"chains": replicas, "warmup": warmup, "draws": draws, "thin": thin}
    return jm.sample(key, None, fluid.start(), fluid.sweep(), keep=fluid.measure, **options)


LIQUID = Fluid(temperature=0.85, density=0.776)


def main():
    return simulate(jax.random.key(0), LIQUID)


def plot(fluid, result, path):
    """The radial distribution function of the replicas' last configurations, and their energies."""
    from matplotlib.figure import Figure
    from scipy.spatial import KDTree

    radii = np.linspace(0.02, fluid.box / 2, 110)
    trees = [KDTree(np.float64(x) % fluid.box, boxsize=fluid.box) for x in result.state.position]
    within = np.mean([tree.count_neighbors(tree, radii) for tree in trees], 0) / fluid.particles
    ideal = fluid.density * 4 / 3 * math.pi * radii**3
    figure = Figure((8, 2.8), layout="constrained")
    structure, energies = figure.subplots(1, 2)
    structure.plot((radii[1:] + radii[:-1]) / 2, np.diff(within) / np.diff(ideal))
    structure.set(xlabel="r / σ", ylabel="g(r)")
    energies.hist(np.ravel(result.draws["energy"]), 40, density=True)
    energies.axvline(-5.5121, color="black", label="NIST's mean")
    energies.set(xlabel="energy per particle", yticks=[])
    energies.legend(frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    result = main()
    print(result.summary())
    print("NIST: energy -5.5121, pressure 0.007")
    for path in sys.argv[1:]:
        plot(LIQUID, result, path)
