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
    return read_data(database(), FULL_NAMES[name].split("-")[0])


def reference(name: str) -> tuple[Arrays, Arrays]:
    """Means and sds of the reference draws, with columns `beta[1]`, `beta[2]` joined in `beta`."""
    chains = _read(database() / "reference_posteriors/draws/draws", FULL_NAMES[name])
    columns = defaultdict(list)
    for label in chains[0]:
        columns[label.split("[")[0]].append(np.concatenate([chain[label] for chain in chains]))
    draws = {key: np.stack(each, axis=1).squeeze() for key, each in columns.items()}
    return {k: x.mean(0) for k, x in draws.items()}, {k: x.std(0) for k, x in draws.items()}


def database(
    variable: str = "POSTERIORDB",
    expected: str = "the root of a clone of https://github.com/stan-dev/posteriordb",
) -> Path:
    """The folder of data and models, under the one that the environment `variable` names."""
    folder = Path(os.environ.get(variable, ""), "posterior_database")
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Set {variable} to {expected}.")
    return folder


def read_data(folder: Path, name: str) -> Arrays:
    """The data set called `name`, from a `database`."""
    return {key: np.asarray(value) for key, value in _read(folder / "data/data", name).items()}


def _read(folder: Path, name: str) -> Any:
    with zipfile.ZipFile(folder / f"{name}.json.zip") as archive:
        return json.loads(archive.read(f"{name}.json"))
