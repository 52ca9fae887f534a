"""How long a Hamiltonian trajectory should be.

In white coordinates a Gaussian direction of sd s oscillates with period 2 pi s, and a quarter of
that carries a draw to an independent one. So the length follows the widest direction.
"""

import math

import jax
import jax.numpy as jnp

from jmcmc.adaptation.metric import matmul
from jmcmc.core.sampler import Window

MAX_STEPS = 1024
_POWER_ITERATIONS = 8
# The width that noise alone gives a round target.
_ROUND_ENOUGH = 1.15


def width(white: jax.Array, widest: jax.Array, window: Window) -> jax.Array:
    """The largest sd of a window's centred white draws, given that of any one coordinate.

    The widest direction is found in half of the chains and measured in the rest. On the same
    draws, noise alone would make it 1 + sqrt(d / n) wide. A lone chain is split in time.
    """
    rows = len(window.filled)
    chains = len(white) // rows
    if chains > 1:
        held_out = jnp.repeat(jnp.arange(chains) % 2 == 1, rows) & jnp.tile(window.filled, chains)
    else:
        held_out = window.filled & (2 * jnp.arange(rows) >= window.filled.sum())

    def sharpen(_: jax.Array, direction: jax.Array) -> jax.Array:
        image = matmul(jnp.where(held_out, 0, matmul(white, direction)), white)
        return image / (jnp.linalg.norm(image) + jnp.finfo(white.dtype).tiny)

    direction = jax.lax.fori_loop(0, _POWER_ITERATIONS, sharpen, white[0])
    variance = jnp.nan_to_num(matmul(white, direction).var(where=held_out))
    return jnp.maximum(jnp.sqrt(variance), widest)


def length(width: jax.Array) -> jax.Array:
    """A quarter period, and up to twice that where the metric could not make the target round.

    Such a target is curved or heavy-tailed. Longer paths cost no more for each effective draw
    there, and they reach its tails.
    """
    return math.pi / 2 * width * jnp.clip(1 + 2.5 * (width - _ROUND_ENOUGH), 1, 2)


def step_limit(length: jax.Array, force: jax.Array, window: Window) -> jax.Array:
    """The most leapfrog steps that are worth taking next, where the force is typically `force`.

    Early on, the metric is too poor for long paths to pay. And steps so short that the force hardly
    acts cannot be what is rejected: walls and jumps are, and need shorter paths.
    """
    early = 4 * 2 ** (16 * window.end)
    return jnp.clip(jnp.minimum(16 * length * force, early), 1, MAX_STEPS)


def jittered(length: jax.Array, count: jax.Array) -> jax.Array:
    """The length that all chains share at a step. Golden-ratio strides spread it evenly.

    Paths of a half period only flip a round direction's sign, so longer ones vary more.
    """
    turn = (count * jnp.uint32(0x9E3779B9)).astype(jnp.int32).astype(length.dtype) * 2.0**-31
    return length + turn * jnp.clip(length - 1.1, 0.3 * length, 0.7 * length)
