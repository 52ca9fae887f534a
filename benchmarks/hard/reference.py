"""What a long run knows of a posterior, kept in a cache folder, and runs judged against it."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from scipy.special import ndtr

from benchmarks import scoring
from benchmarks.hard import catalogue
from benchmarks.job import Row

KNOTS = np.linspace(-3, 3, 25)  # the normal scores at which quantiles are kept
LARGEST_RHAT = 1.01
SMALLEST_ESS = 400
LARGEST_DIVERGENT_SHARE = 0.001


@dataclass(frozen=True)
class Reference:
    """`moments` and `errors` are of normal scores: a row of means, and a row of sds."""

    quantiles: np.ndarray  # (quantity, knot)
    moments: np.ndarray
    errors: np.ndarray
    ess: float
    rhat: float
    divergent_share: float

    @classmethod
    def of(cls, draws: scoring.Arrays, rhat: float, divergent_share: float) -> Self:
        quantiles = np.quantile(scoring.quantities(draws), ndtr(KNOTS), axis=(1, 2)).T
        row = _score(draws, quantiles)
        moments, errors = np.array(row["moments"]), np.array(row["errors"])
        return cls(quantiles, moments, errors, row["work"], rhat, divergent_share)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as fields:
            return cls(**{name: value[()] for name, value in fields.items()})

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished.npz")
        np.savez(unfinished, **asdict(self))
        unfinished.replace(path)

    @property
    def converged(self) -> bool:
        return bool(
            self.rhat <= LARGEST_RHAT
            and self.ess >= SMALLEST_ESS
            and self.divergent_share <= LARGEST_DIVERGENT_SHARE
        )

    def score(self, draws: scoring.Arrays) -> Row:
        """The run's smallest ESS as `work`, and whether it is `right`."""
        row = _score(draws, self.quantiles)
        if "moments" not in row:  # Some quantity is constant, or not finite.
            return row
        return {"work": row["work"]} | scoring.judge_by_estimate(row, self.moments, self.errors)


def path(folder: Path, name: str) -> Path:
    """Where a reference is kept. Other settings, data or another port give another file."""
    posterior = catalogue.POSTERIORS[name]
    digest = hashlib.sha256(repr(posterior.reference).encode())
    if posterior.model:
        digest.update(catalogue.port_path(name).read_bytes())
    for values in catalogue.dataset(name).values():
        digest.update(values.tobytes())
    return folder / f"{name}-{digest.hexdigest()[:12]}.npz"


def _score(draws: scoring.Arrays, quantiles: np.ndarray) -> Row:
    """Score on the scale where the reference is normal, as heavy tails make moments unstable."""
    pairs = zip(scoring.quantities(draws), quantiles, strict=True)
    scores = np.stack([_normal_scores(x, knots) for x, knots in pairs], axis=-1)
    return scoring.score({"scores": scores}, len(scores), None, None, many=True)


def _normal_scores(x: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Strictly increasing, which keeps the ESS, and logarithmic past the outer quantiles."""
    beyond = x - np.clip(x, quantiles[0], quantiles[-1])
    slope = np.ptp(KNOTS) / np.ptp(quantiles)
    return np.interp(x, quantiles, KNOTS) + np.arcsinh(slope * beyond)
