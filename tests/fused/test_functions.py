"""The host's vector versions of exp, log and their relatives, against NumPy in higher precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jmcmc.engines.fused import toolchain
from tests.fused.machines import one_step, run_fused

FUNCTIONS = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh")}
FUNCTIONS |= {"sigmoid": scipy.special.expit}


@pytest.mark.parametrize("instructions", ["native", "portable"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_right_to_a_few_ulp(dtype, instructions, monkeypatch):
    if instructions == "portable":
        monkeypatch.setattr(toolchain, "FLAGS", [f for f in toolchain.FLAGS if "native" not in f])
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    reach = np.log(limits.max) - 3
    sizes = np.exp(rng.uniform(-1, 1, 4000) * np.repeat([reach, 7], 2000))
    x = np.concatenate([sizes, -sizes, rng.uniform(-1.1, 1.1, 4000) * reach, rng.normal(size=4000)])
    x = np.append(x, [0, 1, -1, np.inf, -np.inf, np.nan] + [2] * (instructions == "portable"))
    x = x.astype(dtype)

    def functions(_, x):
        return {name: getattr(jnp, name, jax.nn.sigmoid)(x) for name in FUNCTIONS}

    with jax.enable_x64(dtype == np.float64):
        results = run_fused("host", one_step(functions, (), x[None]))[1]
    for name, function in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.longdouble)).astype(dtype)
        np.testing.assert_allclose(
            results[name].ravel(), expected, rtol=3 * limits.eps, atol=limits.tiny, err_msg=name
        )


def test_a_quotient_that_is_rounded_is_exact():
    widths = np.arange(1, 200, dtype=np.float32)
    steps = np.arange(40, dtype=np.float32)
    job = one_step(lambda steps, width: jnp.floor(steps * width / width).sum(), steps, widths)
    np.testing.assert_array_equal(run_fused("host", job)[1], steps.sum())


def test_64_bit_intermediates_with_x64_off():
    words = np.random.default_rng(0).integers(2**32, size=(1, 20), dtype=np.uint32)
    high = run_fused("host", one_step(lambda _, x: jax.lax.mulhi(x, x), (), words))[1]
    np.testing.assert_array_equal(high[0], words.astype(np.uint64) ** 2 >> 32)
