"""Exact answers by enumeration, computed from the edge list alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jmcmc as jm

LEVEL = 1e-4


def energies(model, spins):
    """For rows of flattened spins."""
    first, second = spins[:, np.asarray(model.graph.edges)].transpose(2, 0, 1)
    coupling, field = np.asarray(model.coupling, float), np.asarray(model.field, float)
    if isinstance(model, jm.spins.Ising):
        return -(coupling * first * second).sum(1) - (field.ravel() * spins).sum(1)
    field = np.broadcast_to(field, (*model.graph.shape, model.states)).reshape(-1, model.states)
    return -(coupling * (first == second)).sum(1) - field[np.arange(len(field)), spins].sum(1)


def enumerated(model):
    """Every configuration, flattened and in lexicographic order, and its probability."""
    spins = np.array(list(itertools.product(model.values.tolist(), repeat=model.graph.sites)))
    weights = np.exp(-float(model.beta) * energies(model, spins))
    if model.clamped is not None:
        clamped = np.asarray(model.clamped).ravel()
        weights *= ((spins == clamped) | (clamped == model.free)).all(1)
    return spins, weights / weights.sum()


def fit(model, draws):
    """The p-value of independent draws, by chi-square over cells of similar configurations."""
    spins, probabilities = enumerated(model)
    ranks = np.searchsorted(model.values, np.reshape(draws, (len(draws), -1)))
    index = np.ravel_multi_index(ranks.T, [len(model.values)] * model.graph.sites)
    assert probabilities[index].all(), "an impossible configuration was drawn"
    order = np.argsort(probabilities, kind="stable")
    cell = np.empty(len(spins), int)
    cell[order] = np.unique(
        np.clip(np.cumsum(probabilities[order]) * 200, 1, 199).astype(int), return_inverse=True
    )[1]
    expected = np.bincount(cell, probabilities) * len(draws)
    observed = np.bincount(cell[index], minlength=len(expected))
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue


@jax.jit
def _walk(kernel, starts, steps):
    def chain(number, start):
        def step(count, state):
            return kernel.advance(jm.core.random.fold(jax.random.key(1), count, number), state)

        return jax.lax.fori_loop(0, steps, step, kernel.start(start)).position

    return jax.vmap(chain)(jnp.arange(len(starts)), starts)


def independent_draws(model, sampler, chains=8000, steps=60):
    """The ends of many chains, which all start from one configuration."""
    start = np.full(model.graph.shape, model.values[0])
    if model.clamped is not None:
        start = np.where(np.asarray(model.clamped) == model.free, start, model.clamped)
    kernel, _ = jm.kernel(model, sampler).bind(start)
    return np.asarray(_walk(kernel, np.broadcast_to(start, (chains, *start.shape)), steps))
