import jax
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.results.result import DrawShape
from tests.checks import key


@pytest.fixture(scope="package")
def run():
    def logdensity(p):
        return (3 * jax.numpy.log(p["rate"]) - p["rate"]).sum() - (p["mu"] - 2) ** 2

    init, support = {"mu": 0.0, "rate": np.ones(2)}, {"rate": jm.positive}
    return jm.sample(key(), logdensity, init, jm.NUTS(), support=support, engine="scan")


@pytest.fixture
def holding(run):
    """A function from any draws to a result that holds them, with no sampling."""

    def make(draws):
        leaves = jax.tree.leaves(draws)
        shape = leaves[0].shape[:2]
        columns = [np.reshape(leaf, (*shape, -1)).astype(np.float32) for leaf in leaves]
        return run.replace(
            draws=draws,
            info=jax.tree.map(lambda x: np.zeros(shape, x.dtype), run.info),
            logdensity=np.zeros(shape),
            statistics=jm.diagnostics.statistics(np.concatenate(columns, -1)),
            draw_shape=DrawShape.of(jax.tree.map(lambda x: x[0, 0], draws)),
            state=run.state.replace(count=np.zeros(shape[0], np.uint32)),
            draw_count=shape[1],
        )

    return make


class OnDisk:
    """Like a leaf of a loaded run. It takes basic indices only, and counts what is read."""

    def __init__(self, array):
        self._array, self.values_read = np.asarray(array), 0
        self.shape, self.dtype, self.size, self.ndim = (
            array.shape,
            array.dtype,
            array.size,
            array.ndim,
        )

    def __getitem__(self, index):
        assert all(isinstance(each, int | slice) for each in index)
        part = self._array[index]
        self.values_read += part.size
        return part

    def __array__(self, dtype=None, copy=None):
        return self[(slice(None),)]


@pytest.fixture
def on_disk():
    def move(result):
        draws, info, logdensity = jax.tree.map(
            OnDisk, (result.draws, result.info, result.logdensity)
        )
        return result.replace(draws=draws, info=info, logdensity=logdensity)

    return move
