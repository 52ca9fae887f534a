"""Toss 32 biased coins at once, one for each bit of a word.

Each coin compares a uniform of its own with its bias, and draws only the digits that it needs. The
first nine are that bit of nine random words, so all coins compare them together. That settles all
but one coin in 512. Those left take a whole word each for their next 32 digits. In one word in two
million a fourth is left, and it shares those last digits with the third.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random

_DIGITS, _TIE_BREAKS = 9, 3
_WORDS = _DIGITS + _TIE_BREAKS
# As for the core's Threefry, the fewest rounds that its authors found to pass all of BigCrush.
_PHILOX_ROUNDS = 7
_PHILOX_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_PHILOX_KEY_STEPS = np.uint32(0x9E3779B9), np.uint32(0xBB67AE85)


def philox(
    key: tuple[Any, Any], counter: tuple[Any, ...], rounds: int = _PHILOX_ROUNDS
) -> tuple[jax.Array, ...]:
    """Philox-4x32 (Salmon, Moraes, Dror and Shaw 2011): four words for each counter."""
    words = tuple(jnp.broadcast_arrays(*counter))
    for _ in range(rounds):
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
    """`_WORDS` arrays of words. A GPU multiplies beside its logic, and a CPU rotates faster."""
    first, second = jax.random.key_data(key)
    places, zero = jax.lax.iota(np.uint32, count), np.uint32(0)
    if jax.default_backend() == "cpu":
        for call in np.arange(_WORDS // 2, dtype=np.uint32):
            yield from _threefry((first, second), (places, call))
    else:
        for call in np.arange(_WORDS // 4, dtype=np.uint32):
            yield from _philox((first, second), (call, places, zero, zero))


def toss(
    key: jax.Array, kinds: list[jax.Array], chances: jax.Array, fixed: list[tuple[jax.Array, float]]
) -> jax.Array:
    """Words whose bits are set with probability `chances[k]` where those of `kinds[k]` are.

    `fixed` pairs further masks with chances of a few digits that are known before tracing.
    """
    scaled = jnp.minimum(chances, 1 - jnp.finfo(chances.dtype).epsneg) * 2**_DIGITS
    heads, tails = (
        scaled.astype(np.uint32),
        ((scaled - jnp.floor(scaled)) * 2.0**32).astype(np.uint32),
    )
    digits = -((heads[:, None] >> jnp.arange(_DIGITS, dtype=np.uint32)) & 1)
    # Kept as a table, or every word's thread would work these out again.
    digits, tails = jax.lax.optimization_barrier((digits, tails))
    words = random_words(key, len(kinds[0]))
    below, tied = jnp.zeros_like(kinds[0]), _union(kinds)
    for place in range(_DIGITS):
        ones = [mask & digits[kind, place] for kind, mask in enumerate(kinds)]
        ones += [mask for mask, chance in fixed if int(chance * 2**_DIGITS) >> place & 1]
        # From the last digit to the first: where two digits are equal, the later ones decide.
        word, bias = next(words), _union(ones)
        below, tied = (below & bias) | ((below | bias) & ~word), tied & ~(word ^ bias)
    for turn, word in enumerate(words, 1):
        served = tied if turn == _TIE_BREAKS else tied & -tied
        won = _union([jnp.where(word < tails[kind], mask, 0) for kind, mask in enumerate(kinds)])
        below, tied = below | (served & won), tied ^ served
    return below


def _union(masks: list[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, masks)
