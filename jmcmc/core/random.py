"""Counter-based random numbers in plain array arithmetic, so that compilers can fuse them.

The generator is Threefry-2x32 with 13 rounds (Salmon, Moraes, Dror and Shaw 2011, "Parallel
random numbers: as easy as 1, 2, 3"). Keys are ordinary JAX keys. Each function hashes its own
counters, so one key serves one call of each of them with no split; `stream` gives further calls.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# The top byte of the second counter word keeps the uses of one key apart.
_FOLD, _BITS, _UNIFORM, _NORMAL, _EXPONENTIAL = (use << 24 for use in range(5))
MAX_CHAINS = 1 << 24
Shape = tuple[int, ...]


def as_key(key: Any) -> jax.Array:
    """One typed key, from a typed or legacy key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if key.shape == ():
            return key
    elif dtype == np.uint32 and key.shape in ((2,), (4,)):
        return jax.random.wrap_key_data(key)
    came = f"an array of shape {key.shape}" if getattr(key, "shape", ()) else repr(key)
    raise TypeError(f"Expected one JAX key, but got {came}. Make one with jax.random.key(seed).")


@functools.cache
def example() -> jax.ShapeDtypeStruct:
    """The shape and dtype of the keys that `fold` makes, for tracing users' functions."""
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def threefry(
    key: tuple[jax.Array, jax.Array], counter: tuple[Any, Any], rounds: int = _ROUNDS
) -> tuple[jax.Array, jax.Array]:
    """Two random words for each pair of counter words."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    left, right = jnp.broadcast_arrays(counter[0] + key[0], counter[1] + key[1])
    for done in range(1, rounds + 1):
        turn = np.uint32(_ROTATIONS[(done - 1) % 8])
        left = jax.lax.add(left, right)
        high = jax.lax.shift_left(right, turn)
        low = jax.lax.shift_right_logical(right, np.uint32(32) - turn)
        right = jax.lax.bitwise_xor(jax.lax.bitwise_or(high, low), left)
        if done % 4 == 0:
            injection = done // 4
            left += schedule[injection % 3]
            right += schedule[(injection + 1) % 3] + np.uint32(injection)
    return left, right


@jax.jit
def _hash(key: jax.Array, first: ArrayLike, second: ArrayLike) -> tuple[jax.Array, jax.Array]:
    data = jax.random.key_data(key)
    words = (data[0], data[-1]) if len(data) <= 2 else (data[0] + data[2], data[1] + data[3])
    return threefry(words, (first, second))


def _words(
    key: jax.Array, shape: Shape, use: int, stream: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    counters = jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    return _hash(key, counters, jnp.asarray(stream, np.uint32) + np.uint32(use))


def fold(key: jax.Array, index: Any, chain: Any = 0) -> jax.Array:
    """A new key for each `index` and `chain`: step t of chain c uses `fold(key, t, c)`."""
    words = _hash(key, jnp.asarray(index, np.uint32), jnp.asarray(chain, np.uint32) + _FOLD)
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl="threefry2x32")


def bits(key: jax.Array, shape: Shape = (), stream: ArrayLike = 0) -> jax.Array:
    """Uniform 32-bit words."""
    return _words(key, shape, _BITS, stream)[0]


def high_word(a: Any, b: Any) -> jax.Array:
    """Of the product of two words. `lax.mulhi` does not always compile on JAX 0.10's CPU."""
    (a_high, a_low), (b_high, b_low) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + (a_low * b_high + (middle & 0xFFFF) >> 16)


def below(key: jax.Array, limit: Any, shape: Shape = (), stream: ArrayLike = 0) -> jax.Array:
    """Integers from 0 to `limit - 1`, uniform to within `limit / 2**64`. Shares `bits`' stream."""
    high, low = _words(key, shape, _BITS, stream)
    limit = jnp.asarray(limit, np.uint32)
    fraction = high * limit
    carry = fraction + high_word(low, limit) < fraction
    return (high_word(high, limit) + carry).astype(np.int32)


def _fraction(word: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A word as a number in (0, 1]. Signed conversion is the one that every CPU vectorises."""
    return ((word >> 1).astype(np.int32).astype(dtype) + 0.5) * 2.0**-31


def uniform(
    key: jax.Array, shape: Shape = (), dtype: DTypeLike = np.float32, stream: ArrayLike = 0
) -> jax.Array:
    """Uniform on the open interval (0, 1)."""
    digits = min(jnp.finfo(dtype).nmant, 31)
    word = _words(key, shape, _UNIFORM, stream)[0] >> (32 - digits)
    return (word.astype(np.int32).astype(dtype) + 0.5) * 2.0**-digits


def exponential(
    key: jax.Array, shape: Shape = (), dtype: DTypeLike = np.float32, stream: ArrayLike = 0
) -> jax.Array:
    """Standard exponential, with a tail that is right down to probabilities of 2**-62."""
    high, low = _words(key, shape, _EXPONENTIAL, stream)
    whole = (high >> 1).astype(np.int32).astype(dtype)
    return -jnp.log((whole + _fraction(low, dtype)) * 2.0**-31)


def normal(
    key: jax.Array, shape: Shape = (), dtype: DTypeLike = np.float32, stream: ArrayLike = 0
) -> jax.Array:
    """Standard normal, by Box and Muller's transform."""
    first, second = _words(key, shape, _NORMAL, stream)
    radius = jnp.sqrt(-2 * jnp.log(_fraction(first, dtype)))
    # Half a turn holds every value of the sine, and needs no range reduction.
    angle = (second.astype(np.int32) | 1).astype(dtype) * (math.pi * 2.0**-32)
    square, series = angle * angle, jnp.zeros_like(angle)
    for order in reversed(range(1, 21 if jnp.finfo(dtype).bits == 64 else 13, 2)):
        series = 1 / math.factorial(order) - square * series
    return radius * angle * series


def categorical(key: jax.Array, logits: jax.Array) -> jax.Array:
    """An index drawn in proportion to `exp(logits)`: the first of racing exponential clocks."""
    times = exponential(key, logits.shape, logits.dtype) + jnp.finfo(logits.dtype).tiny
    return jnp.argmax(logits - logits.max() - jnp.log(times)).astype(np.int32)
