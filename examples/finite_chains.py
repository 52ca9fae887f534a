"""From a transition matrix to Metropolis-Hastings, on a ring of six states.

Run it to print the numbers. Give it a directory, and it also draws the figures there.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jmcmc as jm

STAY = np.eye(6)
CLOCKWISE, BACK = np.roll(STAY, 1, axis=1), np.roll(STAY, -1, axis=1)
# A machine goes round six stages, and leaves each at its own rate.
RATES = np.array([0.2, 0.04, 0.1, 0.3, 0.05, 0.15])


def build():
    """The machine, and two samplers that know nothing of it but its stationary weights."""
    machine = jm.MarkovChain(STAY + RATES[:, None] * (CLOCKWISE - STAY))
    weights = 1 / RATES
    return {
        "Machine": machine,
        "Metropolis": jm.MarkovChain.metropolis_hastings(weights, (CLOCKWISE + BACK) / 2),
        "Metropolis-Hastings": jm.MarkovChain.metropolis_hastings(
            weights, np.tile([0.1, 0.3, 0.15, 0.1, 0.25, 0.1], (6, 1))
        ),
    }


def draw_flows(chains, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    for column, (name, chain) in zip(figure.subplots(2, 3).T, chains.items(), strict=True):
        flows = np.array(chain.stationary()[:, None] * chain.matrix)
        np.fill_diagonal(flows, 0)
        panels = [(np.asarray(chain.matrix), "P", "Blues"), (flows, "flows π P", "Oranges")]
        for axes, (table, title, colours) in zip(column, panels, strict=True):
            axes.imshow(table, cmap=colours, vmin=0, vmax=1.8 * table.max())
            axes.set(title=f"{name}: {title}", xlabel="to", ylabel="from")
            axes.set(xticks=range(6), yticks=range(6))
            for i, j in np.argwhere(table):
                text = f"{table[i, j]:.{2 if title == 'P' else 3}f}".removeprefix("0")
                axes.text(j, i, text, ha="center", va="center", size=7.5)
    figure.savefig(path, dpi=90)


def draw_time(chains, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[3, 2])
    traces, (shares, distances) = left.subplots(3, sharex=True), right.subplots(2)
    steps = np.arange(61)
    for number, (name, chain) in enumerate(chains.items()):
        paths = np.asarray(chain.simulate(jax.random.key(number), steps=10_000, chains=16))
        traces[number].step(range(200), paths[0, :200], color=f"C{number}", linewidth=1)
        traces[number].set(title=name, ylabel="state", yticks=range(6))
        visits = np.bincount(paths.ravel()) / paths.size
        shares.bar(np.arange(6) + (number - 1) / 4, visits, width=1 / 4)
        distances.semilogy(steps, chain.distance(steps))
    traces[-1].set(xlabel="step")
    shares.plot(chains["Machine"].stationary(), "k_", markersize=32)
    shares.set(title="Share of visits, and π (black)", xlabel="state")
    distances.set(title="Distance to π", xlabel="step", ylim=(1e-3, 1))
    figure.savefig(path, dpi=90)


def main(directory=None):
    chains = build()
    if directory is not None:
        draw_flows(chains, Path(directory) / "finite-chains-flows.png")
        draw_time(chains, Path(directory) / "finite-chains-time.png")
    return chains


if __name__ == "__main__":
    for name, chain in main(*sys.argv[1:]).items():
        print(
            f"{name:20} π = {np.round(np.asarray(chain.stationary()), 3)}, "
            f"reversible: {chain.is_reversible()}, mixing time: {chain.mixing_time()}, "
            f"steps from 0 to 5: {chain.hitting_times(5)[0]:.1f}"
        )
