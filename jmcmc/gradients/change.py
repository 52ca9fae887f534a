"""`x - stop_gradient(x)`, as an operation whose value needs no `x`."""

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def change(x: jax.Array) -> jax.Array:
    """Exactly zero, with all the derivatives of `x`.

    The compiler drops whatever computes `x` unless a derivative is taken. This is a primitive
    because JAX may discard a `custom_jvp` rule between one derivative and the next.
    """
    return _change.bind(x)


_change = core.Primitive("jmcmc_change")
_change.def_impl(jnp.zeros_like)
_change.def_abstract_eval(lambda x: x)
mlir.register_lowering(_change, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
batching.defvectorized(_change)
ad.defjvp(_change, lambda tangent, x: tangent)
