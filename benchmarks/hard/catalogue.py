"""The posteriors by name, where their files are, and how each reference is run. Needs no JAX."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks import posteriordb

VARIABLE = "HARD_POSTERIORS"
CHAINS = 4


@dataclass(frozen=True)
class ReferenceRun:
    """nutpie's settings for a reference, and the form of the port that it samples."""

    draws: int
    adaptation: str = "diag"
    target_accept: float = 0.8
    non_centred: tuple[str, ...] = ()  # the normal variables that are in a funnel
    merge_rows: bool = False  # Repeated rows of the data become one, with a weight.
    tune: int = 1000


@dataclass(frozen=True)
class Posterior:
    """The names of its data and model in posteriordb are `None` for the quick start."""

    data: str | None
    model: str | None
    reference: ReferenceRun
    draws: int = 1000


POSTERIORS = {
    "pump_failures": Posterior(None, None, ReferenceRun(25_000, target_accept=0.9), draws=5000),
    "heights": Posterior(None, None, ReferenceRun(25_000, target_accept=0.95)),
    "dogs": Posterior("dogs", "dogs_hierarchical", ReferenceRun(10_000)),
    "eight_schools_centred": Posterior(
        "eight_schools", "eight_schools_centered", ReferenceRun(25_000, "diag", 0.95, ("theta",))
    ),
    "pilots": Posterior("pilots", "pilots", ReferenceRun(10_000, "low_rank", 0.99, ("a", "b"))),
    "seeds": Posterior("seeds_data", "seeds_model", ReferenceRun(15_000, "diag", 0.95, ("b",))),
    "glmm_poisson": Posterior(
        "GLMM_Poisson_data", "GLMM_Poisson_model", ReferenceRun(15_000, "diag", 0.9, ("eps",))
    ),
    "prophet": Posterior("rstan_downloads", "prophet", ReferenceRun(5000, "low_rank")),
    "rats": Posterior("rats_data", "rats_model", ReferenceRun(10_000)),
    "accel_gp": Posterior("mcycle_gp", "accel_gp", ReferenceRun(3000, "diag", 0.99)),
    "radon_centred": Posterior(
        "radon_mn",
        "radon_hierarchical_intercept_centered",
        ReferenceRun(10_000, "diag", 0.9, ("alpha",)),
    ),
    "irt_2pl": Posterior("irt_2pl", "irt_2pl", ReferenceRun(5000, "diag", 0.8, ("theta",))),
    "radon_slopes": Posterior(
        "radon_mn", "radon_variable_intercept_slope_noncentered", ReferenceRun(10_000, "diag", 0.9)
    ),
    "glmm1": Posterior("GLMM_data", "GLMM1_model", ReferenceRun(5000)),
    "mh": Posterior("Mh_data", "Mh_model", ReferenceRun(8000)),
    "radon_county": Posterior("radon_mod", "radon_county", ReferenceRun(5000)),
    "uk_drivers": Posterior(
        "uk_drivers", "state_space_stochastic_level_stochastic_seasonal", ReferenceRun(5000)
    ),
    "latent_regression_irt": Posterior(
        "fims_Aus_Jpn_irt", "2pl_latent_reg_irt", ReferenceRun(4000)
    ),
    "lsat": Posterior("lsat_data", "lsat_model", ReferenceRun(4000)),
    "ovarian": Posterior("ovarian", "logistic_regression_rhs", ReferenceRun(3000, "diag", 0.9)),
    "bym2": Posterior("traffic_accident_nyc", "bym2_offset_only", ReferenceRun(2500)),
    # The slowest is last, so that a deadline cuts off no other.
    "election88": Posterior(
        "election88",
        "election88_full",
        ReferenceRun(2500, "low_rank", 0.95, ("a", "b", "c", "e"), merge_rows=True),
    ),
}


def dataset(name: str) -> posteriordb.Arrays:
    data = POSTERIORS[name].data
    return posteriordb.read_data(database(), data) if data else {}


def port_path(name: str) -> Path:
    return database() / "models" / "pymc" / f"{POSTERIORS[name].model}.py"


def database() -> Path:
    return posteriordb.database(
        VARIABLE, "a clone of https://github.com/twiecki/posteriordb, which has the PyMC ports"
    )
