"""nutpie through PyMC. Imports no JAX, so that it can run in an environment of its own."""

from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import scoring
from benchmarks.job import Row, Trial
from benchmarks.posteriordb import dataset, reference

MODELS = ("eight_schools", "kidiq", "arK", "sblrc")


def sample(compiled: Any, **options: Any) -> Any:
    import nutpie

    return nutpie.sample(compiled, save_warmup=False, progress_bar=False, **options)


def trials(model: str, chains: int, draws: int) -> list[Trial]:
    """Both metrics, each with nutpie's own length of warm-up and with a short one."""
    import nutpie

    mean, sd = reference(model)

    @cache
    def compiled() -> Any:
        return nutpie.compile_pymc_model(_pymc_model(model))

    def run(adaptation: str, tune: int | None, seed: int) -> Any:
        options = {"chains": chains, "draws": draws, "tune": tune, "adaptation": adaptation}
        return sample(compiled(), seed=seed, **options)

    def score(trace: Any) -> Row:
        positions = {name: trace.posterior[name].values for name in mean}
        return scoring.score(positions, chains, mean, sd, many=False)

    return [
        Trial(
            partial(run, adaptation, tune),
            score,
            chains * draws,
            {"sampler": f"nutpie {adaptation}", "warmup": tune or "default"},
            compiled,
        )
        for adaptation in ("low_rank", "diag")
        for tune in (None, 200)
    ]


def _pymc_model(name: str) -> Any:
    import pymc as pm

    data = dataset(name)
    with pm.Model() as model:
        if name == "eight_schools":
            mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("eta", shape=8))
            pm.Normal("y", theta, data["sigma"], observed=data["y"])
        elif name == "kidiq":
            beta, sigma = pm.Flat("beta", shape=2), pm.HalfCauchy("sigma", 2.5)
            pm.Normal("y", beta[0] + beta[1] * data["mom_iq"], sigma, observed=data["kid_score"])
        elif name == "arK":
            windows = np.lib.stride_tricks.sliding_window_view(data["y"], data["K"] + 1)
            lagged, y = windows[:, -2::-1].copy(), windows[:, -1].copy()
            alpha, beta = pm.Normal("alpha", 0, 10), pm.Normal("beta", 0, 10, shape=int(data["K"]))
            pm.Normal("y", alpha + lagged @ beta, pm.HalfCauchy("sigma", 2.5), observed=y)
        else:
            beta, sigma = pm.Normal("beta", 0, 10, shape=int(data["D"])), pm.HalfNormal("sigma", 10)
            pm.Normal("y", data["X"] @ beta, sigma, observed=data["y"])
    return model
