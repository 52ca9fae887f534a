"""Read the clone of posteriordb that the variable POSTERIORDB names. Needs no JAX."""

import json
import os
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

FULL_NAMES = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "kidiq": "kidiq-kidscore_momiq",
    "arK": "arK-arK",
    "sblrc": "sblrc-blr",
    "mixture": "low_dim_gauss_mix-low_dim_gauss_mix",
    "garch": "garch-garch11",
    "gp": "gp_pois_regr-gp_pois_regr",
    "lotka_volterra": "hudson_lynx_hare-lotka_volterra",
}


def dataset(name: str) -> Arrays:
    """The data of the posterior called `name`."""
    fields = _read("data/data", FULL_NAMES[name].split("-")[0])
    return {key: np.asarray(value) for key, value in fields.items()}


def reference(name: str) -> tuple[Arrays, Arrays]:
    """Means and sds of the reference draws, with columns `beta[1]`, `beta[2]` joined in `beta`."""
    chains = _read("reference_posteriors/draws/draws", FULL_NAMES[name])
    columns = defaultdict(list)
    for label in chains[0]:
        columns[label.split("[")[0]].append(np.concatenate([chain[label] for chain in chains]))
    draws = {key: np.stack(each, axis=1).squeeze() for key, each in columns.items()}
    return {k: x.mean(0) for k, x in draws.items()}, {k: x.std(0) for k, x in draws.items()}


def _read(folder: str, name: str) -> Any:
    if "POSTERIORDB" not in os.environ:
        raise FileNotFoundError(
            "Set POSTERIORDB to the root of a clone of https://github.com/stan-dev/posteriordb."
        )
    path = Path(os.environ["POSTERIORDB"], "posterior_database", folder, f"{name}.json.zip")
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(f"{name}.json"))
