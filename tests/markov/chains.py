"""Seeded transition matrices of each kind."""

import numpy as np
from scipy import linalg, sparse


def stochastic(weights):
    return weights / weights.sum(1)[:, None]


def shuffled(rng, matrix):
    order = rng.permutation(len(matrix))
    return matrix[order][:, order]


def positive(rng, size):
    return stochastic(rng.exponential(size=(size, size)) ** 2)


def reducible(rng, size, classes=3):
    """Recurrent classes, and transient states that lead to all of them."""
    part = size // (classes + 1)
    blocks = [positive(rng, part) for _ in range(classes)]
    matrix = linalg.block_diag(*blocks, np.zeros((size - classes * part,) * 2))
    matrix[classes * part :] = positive(rng, size)[classes * part :]
    return shuffled(rng, matrix)


def transient(rng, size):
    return reducible(rng, size, classes=1)


def periodic(rng, size):
    phase = np.arange(size) % 3
    return shuffled(rng, stochastic(positive(rng, size) * ((phase[:, None] + 1) % 3 == phase)))


def nearly_reducible(rng, size):
    group = np.arange(size) % 3
    return stochastic(positive(rng, size) * np.where(group[:, None] == group, 1, 1e-15))


def scattered(rng, size):
    """One or two moves from each state, and so any structure at all."""
    weights = np.zeros((size, size))
    weights[np.arange(size), rng.integers(size, size=(2, size))] = rng.random((2, size))
    return stochastic(weights * (weights >= 0.6 * weights.max(1, keepdims=True)))


def walk(up, down):
    """A sparse walk on a line, with these chances of a step from each state that has one."""
    moves = sparse.diags_array([up, down], offsets=[1, -1]).tocsr()
    return moves + sparse.diags_array(1 - moves.sum(1))


KINDS = (positive, reducible, transient, periodic, nearly_reducible, scattered)
