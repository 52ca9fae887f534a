"""The phase transition of the square-lattice Ising model, beside Onsager's and Yang's solutions.

`python examples/ising.py FILE` also draws it.
"""

import sys

import jax
import numpy as np
from scipy import special

import jmcmc as jm

CRITICAL = np.log(1 + np.sqrt(2)) / 2


def onsager_energy(beta):
    sinh, cosh = np.sinh(2 * beta), np.cosh(2 * beta)
    elliptic = special.ellipk((2 * sinh / cosh**2) ** 2)
    return -cosh / sinh * (1 + 2 / np.pi * (2 * (sinh / cosh) ** 2 - 1) * elliptic)


def yang_magnetisation(beta):
    return np.maximum(1 - np.sinh(2 * beta) ** -4.0, 0) ** 0.125


def main(side=64, betas=(0.3, 0.35, 0.39, 0.42, 0.44, 0.46, 0.5, 0.55, 0.6)):
    """One run for each temperature, under `vmap`. Clusters keep the critical one quick."""
    square = jm.spins.lattice((side, side))

    def run(key, beta):
        model = jm.spins.Ising(square, beta)

        def measure(spins):
            energy, order = model.energy(spins) / square.sites, abs(model.magnetisation(spins))
            return {"energy": energy, "order": order}

        return jm.sample(key, model, model.random, jm.SwendsenWang(), keep=measure, thin=5)

    betas = np.array(betas)
    return betas, jax.vmap(run)(jax.random.split(jax.random.key(0), len(betas)), betas)


def plot(betas, results, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 5.4), layout="constrained")
    top, bottom = figure.subfigures(2)
    fine, side = np.linspace(betas[0], betas[-1], 600), results.state.position.shape[-1]
    curves = {"energy": onsager_energy, "order": yang_magnetisation}
    labels = {"energy": "energy per site", "order": "|magnetisation|"}
    for axes, name in zip(top.subplots(1, 2), curves, strict=True):
        axes.plot(fine, curves[name](fine), color="0.4", label="infinite lattice")
        axes.plot(betas, results.mean[name], "o", label=f"{side} × {side}")
        axes.set(xlabel="β", ylabel=labels[name])
    axes.legend(frameon=False)
    shown = 0, abs(betas - CRITICAL).argmin(), abs(betas - 0.5).argmin()
    for axes, number in zip(bottom.subplots(1, 3), shown, strict=True):
        axes.imshow(results.state.position[number, 0], cmap="Blues", vmin=-1.2, vmax=1.3)
        axes.set(title=f"β = {betas[number]:g}", xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    betas, results = main()
    print("beta   energy  Onsager     |m|    Yang  ok")
    rows = zip(betas, results.mean["energy"], results.mean["order"], results.ok, strict=True)
    for beta, energy, order, ok in rows:
        exact = onsager_energy(beta), yang_magnetisation(beta)
        print(f"{beta:.2f} {energy:8.4f} {exact[0]:8.4f} {order:7.4f} {exact[1]:7.4f}  {ok}")
    for path in sys.argv[1:]:
        plot(betas, results, path)
