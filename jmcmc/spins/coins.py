"""Toss 32 biased coins at once, one for each bit of a word.

Each coin has a 24-bit uniform of its own, whose digits are that bit of 24 random words. It is
compared with the coin's bias a digit at a time, in logic that acts on all the bits together.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random

DIGITS = 24
_PHILOX_ROUNDS = 10
_PHILOX_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_PHILOX_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def philox(key: tuple[Any, Any], counter: tuple[Any, Any, Any, Any]) -> tuple[jax.Array, ...]:
    """Philox-4x32-10 (Salmon, Moraes, Dror and Shaw 2011): four words for each counter."""
    words = tuple(jnp.broadcast_arrays(*counter))
    for _ in range(_PHILOX_ROUNDS):
        high, low = zip(*map(_product, words[::2], _PHILOX_MULTIPLIERS), strict=True)
        words = high[1] ^ words[1] ^ key[0], low[1], high[0] ^ words[3] ^ key[1], low[0]
        key = key[0] + _PHILOX_KEY_STEPS[0], key[1] + _PHILOX_KEY_STEPS[1]
    return words


def _product(word: jax.Array, multiplier: np.uint64) -> tuple[jax.Array, jax.Array]:
    """The high and low words. This is one GPU instruction, where `mulhi` and `mul` are two."""
    with jax.enable_x64():
        product = word.astype(np.uint64) * multiplier
        return (product >> np.uint64(32)).astype(np.uint32), product.astype(np.uint32)


_philox, _threefry = jax.jit(philox), jax.jit(random.threefry, inline=True)


def random_words(key: jax.Array, count: int) -> Iterator[jax.Array]:
    """`DIGITS` arrays of words. A GPU multiplies beside its logic, and a CPU rotates faster."""
    first, second = jax.random.key_data(key)
    places, zero = jax.lax.iota(np.uint32, count), np.uint32(0)
    if jax.default_backend() == "cpu":
        for call in np.arange(DIGITS // 2, dtype=np.uint32):
            yield from _threefry((first, second), (places, call))
    else:
        for call in np.arange(DIGITS // 4, dtype=np.uint32):
            yield from _philox((first, second), (call, places, zero, zero))


def toss(
    key: jax.Array, kinds: list[jax.Array], chances: jax.Array, fixed: list[tuple[jax.Array, float]]
) -> jax.Array:
    """Words whose bits are set with probability `chances[k]` where those of `kinds[k]` are.

    `fixed` pairs further masks with chances that are known before tracing, and so cost less.
    """
    levels = jnp.minimum(jnp.round(chances * 2**DIGITS), 2**DIGITS - 1).astype(np.uint32)
    digits = -((levels[:, None] >> jnp.arange(DIGITS, dtype=np.uint32)) & 1)
    digits = BARRIER(digits)
    below = jnp.zeros_like(kinds[0])
    for place, word in enumerate(random_words(key, len(below))):
        ones = [mask & digits[kind, place] for kind, mask in enumerate(kinds)]
        ones += [mask for mask, chance in fixed if round(chance * 2**DIGITS) >> place & 1]
        # From the last digit to the first: where two digits are equal, the later ones decide.
        bias = functools.reduce(operator.or_, ones)
        below = (below & bias) | ((below | bias) & ~word)
    return below


BARRIER = jax.lax.optimization_barrier
