"""Effective sample size, and whether a run is right. The same code scores every library."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.job import Row

Arrays = Mapping[str, Any]

MEAN_TOLERANCE = 0.1  # in reference sds
SD_TOLERANCE = 0.1
MCSE_MULTIPLE = 4
# Among thousands of quantities, some miss those limits by chance alone. There, sds too are
# allowed their Monte Carlo error, and the multiple is larger.
MCSE_MULTIPLE_AMONG_MANY = 5


def chains_to_score(size: int) -> int:
    """How many chains are scored, when a position has `size` numbers."""
    return int(np.clip(32768 // size, 16, 256))


def quantities(draws: Arrays) -> np.ndarray:
    """All the entries of `draws` (chain, draw, ...), as one array (quantity, chain, draw)."""
    columns = [np.reshape(draws[name], (*draws[name].shape[:2], -1)) for name in sorted(draws)]
    return np.moveaxis(np.concatenate(columns, axis=2, dtype=np.float64), 2, 0)


def score(draws: Arrays, chains: int, mean: Arrays | None, sd: Arrays | None, many: bool) -> Row:
    """Score `draws` (chain, draw, ...), which stand for `chains` chains.

    `work` is the smallest bulk or tail ESS. With no reference, `judge_by_peers` adds `right`.
    """
    from arviz_stats.base import array_stats

    x = quantities(draws)
    if not (np.isfinite(x).all() and np.ptp(x, axis=(1, 2)).all()):
        return {"work": 0.0, "right": False}
    bulk = array_stats.ess(x, method="bulk")
    tail = array_stats.ess(x, method="tail", prob=(0.05, 0.95))
    smallest = np.minimum(bulk, tail)
    centre, spread = x.mean((1, 2)), x.std((1, 2))
    squares = np.square((x - centre[:, None, None]) / spread[:, None, None])
    moments = np.array([centre, spread])
    of_squares = array_stats.ess(squares, method="mean")  # They mix more slowly than the tails.
    errors = spread * np.array([bulk**-0.5, squares.std((1, 2)) / 2 * of_squares**-0.5])
    row: Row = {"work": smallest.min() * chains / x.shape[1]}
    if mean is None or sd is None:
        return row | {"moments": moments.tolist(), "errors": errors.tolist()}
    known = [
        np.concatenate([np.ravel(each[name]) for name in sorted(draws)]) for each in (mean, sd)
    ]
    return row | _judge(moments, errors, np.array(known), many)


def judge_by_peers(rows: Sequence[Row]) -> None:
    """Judge one model's runs against the peers' pooled moments, weighted by their ESS."""
    runs = [row for row in rows if "moments" in row]
    peers = [row for row in runs if "jmcmc" not in row["libraries"]]
    if not peers:
        return
    weights = np.array([row["work"] for row in peers])[:, None, None]
    weights /= weights.sum()
    pooled = (weights * [row["moments"] for row in peers]).sum(0)
    pooled_errors = np.linalg.norm(weights * [row["errors"] for row in peers], axis=0)
    for row in runs:
        row.update(judge_by_estimate(row, pooled, pooled_errors))


def judge_by_estimate(row: Row, moments: np.ndarray, errors: np.ndarray) -> Row:
    """Judge a scored run against means and sds that have Monte Carlo errors of their own."""
    return _judge(np.array(row["moments"]), np.hypot(row["errors"], errors), moments, many=True)


def _judge(moments: np.ndarray, errors: np.ndarray, known: np.ndarray, many: bool) -> Row:
    """Each array holds a row of means and a row of sds. A `miss` over 1 is wrong."""
    multiples = [MCSE_MULTIPLE_AMONG_MANY] * 2 if many else [MCSE_MULTIPLE, 0]
    limits = np.outer([MEAN_TOLERANCE, SD_TOLERANCE], known[1])
    allowed = np.maximum(limits, np.array(multiples)[:, None] * errors)
    miss = float((np.abs(moments - known) / allowed).max())
    return {"right": miss <= 1, "miss": miss}
