"""Read {name: [position, ...]} as JSON, and print the PyMC log-densities there in the same way."""

import json
import sys

import numpy as np
import pymc as pm
from pymc.model.transform.conditioning import remove_value_transforms
from pytensor.compile.mode import get_mode

from benchmarks.hard import ports

# Without these rewrites, a Bernoulli with a large logit has a log-density of -inf.
INTERPRETED = get_mode("FAST_COMPILE").including("canonicalize", "stabilize")


def logdensities(model: pm.Model, positions: list[dict[str, list[float]]]) -> list[float]:
    logp = remove_value_transforms(model).compile_logp(mode=INTERPRETED)
    return [float(logp({key: np.asarray(x) for key, x in each.items()})) for each in positions]


if __name__ == "__main__":
    answers = {
        name: [logdensities(form(name), positions) for form in (ports.port, ports.reference_form)]
        for name, positions in json.load(sys.stdin).items()
    }
    json.dump(answers, sys.stdout)
