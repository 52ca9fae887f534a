"""Do counts of moves come from a given matrix?"""

import numpy as np
from scipy import stats


def follows(counts, matrix):
    """No impossible move, and Pearson's test passed at a level of 1e-4."""
    expected = counts.sum(1, keepdims=True) * np.asarray(matrix, float)
    possible = expected > 0
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - possible.any(1).sum()
    return not counts[~possible].any() and stats.chi2.sf(statistic, freedom) > 1e-4
