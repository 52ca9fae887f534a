"""Assertions whose tolerance is the Monte Carlo error."""

import warnings

import jax
import numpy as np

import jmcmc as jm

STANDARD_ERRORS = 4.5


def key(seed=0):
    return jax.random.key(seed)


def assert_mean(draws, expected, within):
    """`draws` is (chain, draw, ...). `within` is the error that the run must be able to detect."""
    draws = np.asarray(draws, float)
    allowed = STANDARD_ERRORS * np.asarray(jm.diagnostics.mcse(draws))
    assert (allowed < within).all(), f"too few draws to tell: {allowed}"
    np.testing.assert_array_less(abs(draws.mean((0, 1)) - expected), allowed)


def assert_moments(draws, mean, sd, within=0.2):
    """`within` is in sds for the mean, and relative for the sd."""
    standard = (np.asarray(draws, float) - mean) / sd
    assert_mean(standard, 0, within)
    assert_mean(standard**2, 1, 2 * within)


def doubtful(*arguments, **options):
    """`jm.sample`, for runs that need not be `ok`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jm.SamplingWarning)
        return jm.sample(*arguments, **options)


def assert_trees_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)
