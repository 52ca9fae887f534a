"""The posteriors in PyMC. Imports no JAX, so that it can run in nutpie's environment."""

import runpy

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pymc.model.transform.conditioning import change_value_transforms

from benchmarks.hard import catalogue
from benchmarks.posteriordb import Arrays


def port(name: str) -> pm.Model:
    """The model as it is written."""
    return _QUICK_START[name]() if name in _QUICK_START else _build(name, catalogue.dataset(name))


def reference_form(name: str) -> pm.Model:
    """The same posterior over the same variables, in a form that NUTS samples well."""
    run = catalogue.POSTERIORS[name].reference
    model = _with_merged_rows(name) if run.merge_rows else port(name)
    return change_value_transforms(model, dict.fromkeys(run.non_centred, _StandardScore()))


def _build(name: str, arrays: Arrays) -> pm.Model:
    data = {key: x if x.ndim else x.item() for key, x in arrays.items()}
    return runpy.run_path(str(catalogue.port_path(name)), {"pm": pm, "np": np})["make_model"](data)


def _with_merged_rows(name: str) -> pm.Model:
    """For a port with one observed variable, whose arrays of data are the columns of one table."""
    data = catalogue.dataset(name)
    columns = {key: x for key, x in data.items() if x.ndim}
    table = np.column_stack(list(columns.values()))
    _, rows, counts = np.unique(table, axis=0, return_index=True, return_counts=True)
    with _build(name, data | {key: x[rows] for key, x in columns.items()}) as model:
        (observed,) = model.observed_RVs
        pm.Potential("repeats", (counts - 1) * pm.logp(observed, model.rvs_to_values[observed]))
    return model


class _StandardScore(Transform):
    """PyMC passes a transform the inputs of its variable, which end with the mean and the sd."""

    name = "standard"
    ndim_supp = 0

    def forward(self, value: pt.TensorVariable, *inputs: pt.TensorVariable) -> pt.TensorVariable:
        return (value - inputs[-2]) / inputs[-1]

    def backward(self, value: pt.TensorVariable, *inputs: pt.TensorVariable) -> pt.TensorVariable:
        return inputs[-2] + inputs[-1] * value

    def log_jac_det(
        self, value: pt.TensorVariable, *inputs: pt.TensorVariable
    ) -> pt.TensorVariable:
        return pt.log(inputs[-1]) + pt.zeros_like(value)


def _pump_failures() -> pm.Model:
    hours = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5], np.float32)
    with pm.Model() as model:
        rates = pm.Gamma("rates", pm.Exponential("alpha", 1), pm.Gamma("beta", 0.1, 1), shape=10)
        pm.Poisson("failures", rates * hours, observed=[5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
    return model


def _heights() -> pm.Model:
    heights = [1.62, 1.75, 1.70, 1.81, 1.68, 1.77, 1.59, 1.73]
    with pm.Model() as model:
        pm.Normal("heights", pm.Flat("mean"), pm.Exponential("sd", 1), observed=heights)
    return model


_QUICK_START = {"pump_failures": _pump_failures, "heights": _heights}
