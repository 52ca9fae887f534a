// The prelude for the host: one chain is one thread, and a parallel loop works on vectors.

#define FUNCTION static inline __attribute__((always_inline))
#define SUBROUTINE static __attribute__((noinline))
#define LIBM(name) __builtin_##name
#define MEMCPY __builtin_memcpy
#include "common.h"

#if defined(__AVX512F__)
constexpr int VECTOR_BITS = 512;
#elif defined(__AVX2__)
constexpr int VECTOR_BITS = 256;
#else
constexpr int VECTOR_BITS = 128;
#endif

// A power of two that fits both the loop and a register.
constexpr int vector_width(int extent, int bits) {
  int width = VECTOR_BITS / bits;
  while (width > extent) width /= 2;
  return width;
}

template <class T, int W> struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * W)));
};
template <class T, int W> using Vector = typename VectorOf<T, W>::type;
template <class T> T value_of(T);
template <class V> using Element = decltype(value_of(V{}[0]));
template <class V> constexpr int width = sizeof(V) / sizeof(Element<V>);
template <class V> using Bits = decltype(V{} < V{});  // signed integers of the same size

template <class V, class T> FUNCTION V splat(T x) { return Element<V>(x) - V{}; }
template <class To, class From> FUNCTION To convert(From x) {
  return __builtin_convertvector(x, To);
}

#define EACH(V, expression)                                              \
  V result = {};                                                            \
  _Pragma("GCC unroll 16") for (int k = 0; k < width<V>; k++) result[k] = expression; \
  return result

template <int W, class T> FUNCTION Vector<T, W> load(const T* array, int first) {
  Vector<T, W> x;
  MEMCPY(&x, array + first, sizeof x);
  return x;
}
template <int W, class T> FUNCTION Vector<T, W> load(const T* array, Vector<i32, W> where) {
  using V = Vector<T, W>;
  EACH(V, array[where[k]]);
}
template <int W, class T, class V> FUNCTION void store(T* array, int first, V x) {
  MEMCPY(array + first, &x, sizeof x);
}
template <int W, class T, class V> FUNCTION void store(T* array, Vector<i32, W> where, V x) {
  for (int k = 0; k < W; k++) array[where[k]] = x[k];
}

alignas(64) static const i32 COUNTING[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// A turn takes `count` vectors, of which this is the one at `place`. The last vectors overlap those
// before, so nothing reads past the end. `fresh` masks the repeats.
#define PARALLEL(n, count) for (int turn = 0; turn < (n - 1) / (W * count) + 1; turn++)
#define INDEX(i, first, fresh, n, count, place)                                    \
  const int due_##i = (turn * count + place) * W;                                  \
  const int first = n % (W * count) == 0 || due_##i < n - W ? due_##i : n - W;     \
  const Vector<i32, W> i = first + load<W>(COUNTING, 0);                           \
  const Mask fresh = n % (W * count) == 0 ? ~Mask{} : convert<Mask>(i >= due_##i)
#define END_PARALLEL
#define REPEAT(i, n) for (int i = 0; i < n; i++)
#define SYNC()
#define COPY(to, from, n) MEMCPY(to, from, n * sizeof *to)
#define FILL(array, value, n) fill<vector_width(n, 8 * sizeof *array), n>(array, value)
#define ACCUMULATE(array, places, amounts, n)         \
  _Pragma("GCC unroll 4") for (int i = 0; i < n; i++) \
    if (places[i] >= 0) array[places[i]] += amounts[i]
#define ACROSS(T, total, vector, merged) \
  total = across(vector, [](auto a, auto b) __attribute__((always_inline)) { \
    return decltype(a)(merged); \
  })

template <class T> FUNCTION void swap(T& a, T& b) {
  T first = a;
  a = b;
  b = first;
}

template <int W, int n, class T> FUNCTION void fill(T* array, T value) {
  for (int i = 0; i < n; i += W) store<W>(array, i < n - W ? i : n - W, splat<Vector<T, W>>(value));
}

template <class V, class F> FUNCTION Element<V> across(V x, F merge) {
  if constexpr (width<V> == 1) {
    return x[0];
  } else {
    struct Halves { Vector<Element<V>, width<V> / 2> low, high; };
    Halves halves = bitcast<Halves>(x);
    return across(merge(halves.low, halves.high), merge);
  }
}

namespace m {

#define VECTOR template <class V, class T = Element<V>> FUNCTION V
#define SINGLE (sizeof(T) == 4)
#define BY_ELEMENT(name) VECTOR name(V x) { EACH(V, name(x[k])); }
#define BY_ELEMENTS(name) VECTOR name(V x, V y) { EACH(V, name(x[k], y[k])); }

FUNCTION f32 rsqrt(f32 x) { return 1 / sqrt(x); }
FUNCTION f64 rsqrt(f64 x) { return 1 / sqrt(x); }

BY_ELEMENT(exp2) BY_ELEMENT(log2) BY_ELEMENT(sin) BY_ELEMENT(cos) BY_ELEMENT(tan) BY_ELEMENT(cbrt)
BY_ELEMENT(round) BY_ELEMENTS(pow) BY_ELEMENTS(atan2) BY_ELEMENTS(fmod)

template <class M, class V> FUNCTION V select(M mask, V yes, V no) {
  return convert<Bits<V>>(mask) != 0 ? yes : no;
}

template <class T> constexpr int FRACTION_BITS = SINGLE ? 23 : 52;
template <class T> constexpr int BIAS = SINGLE ? 127 : 1023;
// Adding this to a small number rounds it to an integer, which is left in the low bits.
template <class T> constexpr T ROUNDER = SINGLE ? 0x1.8p23 : 0x1.8p52;
// log 2 in two parts. The first is short, so its multiples are exact.
template <class T> constexpr T LOG2_HIGH = SINGLE ? 0x1.63p-1 : 0x1.62e42feep-1;
template <class T> constexpr T LOG2_LOW = SINGLE ? -2.12194440055e-4 : 1.9082149292705877e-10;

VECTOR abs(V x) { return (V)((Bits<V>)x & ~(Bits<V>)splat<V>(-0.0)); }
VECTOR with_sign(V x, V sign) {
  return (V)((Bits<V>)x | ((Bits<V>)sign & (Bits<V>)splat<V>(-0.0)));
}

VECTOR sqrt(V x) {
#ifdef __AVX__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (SINGLE) asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    else asm("vsqrtpd %1, %0" : "=v"(x) : "v"(x));
    return x;
  }
#endif
  EACH(V, sqrt(x[k]));
}
VECTOR rsqrt(V x) { return 1 / sqrt(x); }

VECTOR fma(V a, V b, V c) {
#ifdef __FMA__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (SINGLE) asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    else asm("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
#endif
  EACH(V, fma(a[k], b[k], c[k]));
}

VECTOR rint(V x) {
  constexpr T whole = SINGLE ? 0x1p23 : 0x1p52;
  return abs(x) < whole ? with_sign(abs(x) + whole - whole, x) : x;
}
VECTOR floor(V x) { return rint(x) > x ? rint(x) - 1 : rint(x); }
VECTOR ceil(V x) { return -floor(-x); }

// x 2^n, for a whole n. In two halves, so that it overflows and underflows as it should.
VECTOR scale(V x, V n) {
#ifdef __AVX512VL__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (SINGLE) asm("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    else asm("vscalefpd %2, %1, %0" : "=v"(x) : "v"(x), "v"(n));
    return x;
  }
#endif
  Bits<V> power = (Bits<V>)(n + ROUNDER<T>) - (Bits<V>)splat<V>(ROUNDER<T>), half = power >> 1;
  x *= (V)((half + BIAS<T>) << FRACTION_BITS<T>);
  return x * (V)((power - half + BIAS<T>) << FRACTION_BITS<T>);
}

template <class T> constexpr T EXP_LIMIT = SINGLE ? 110 : 750;

// Split exp(x) into (1 + result) 2^n, if |x| is within the limit.
VECTOR split_exp(V x, V& n) {
  n = x * T(1.44269504088896340736) + ROUNDER<T> - ROUNDER<T>;
  V r = x - n * LOG2_HIGH<T> - n * LOG2_LOW<T>, square = r * r;
  V series = r * T(1. / 5040) + T(1. / 720);  // Taylor's, as |r| < 0.35
  if constexpr (!SINGLE) {
    V tail = r * (1. / 6227020800) + 1. / 479001600;
    tail = tail * square + (r * (1. / 39916800) + 1. / 3628800);
    series += (tail * square + (r * (1. / 362880) + 1. / 40320)) * square;
  }
  series = (series * square + (r * T(1. / 120) + T(1. / 24))) * square + (r * T(1. / 6) + T(0.5));
  return series * square + r;
}

VECTOR exp(V x) {
  V n, rest = split_exp(x, n);
  return abs(x) > EXP_LIMIT<T> ? (x > 0 ? splat<V>(INFINITE) : V{}) : scale(1 + rest, n);
}

VECTOR expm1(V x) {
  V n, rest = split_exp(x, n), power = scale(splat<V>(1), n);
  return abs(x) > 40 ? exp(x) - 1 : x == 0 ? x : rest * power + (power - 1);
}

VECTOR tanh(V x) {
  V grown = expm1(2 * abs(x));
  return with_sign(abs(x) > 20 ? splat<V>(1) : grown / (grown + 2), x);
}

// With x = 2^n (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - 2 s²/3 - ...).
VECTOR log(V x) {
  constexpr T smallest = SINGLE ? 0x1p-126 : 0x1p-1022;  // XLA takes less for zero.
  Bits<V> power = ((Bits<V>)x - (Bits<V>)splat<V>(0.70710678118654752440)) >> FRACTION_BITS<T>;
  V f = (V)((Bits<V>)x - (power << FRACTION_BITS<T>)) - 1;
  V n = (V)(power + (Bits<V>)splat<V>(ROUNDER<T>)) - ROUNDER<T>;
  V s = f / (2 + f), z = s * s, series = splat<V>(2. / 9);
  if constexpr (!SINGLE) {
    V tail = ((z * (2. / 21) + 2. / 19) * z + 2. / 17) * z + 2. / 15;
    series += ((tail * z + 2. / 13) * z + 2. / 11) * z;
  }
  series = (((series * z + T(2. / 7)) * z + T(2. / 5)) * z + T(2. / 3)) * z;
  V y = n * LOG2_HIGH<T> + (f - (s * (f - series) - n * LOG2_LOW<T>));
  y = x < T(INFINITE) ? y : x;
  y = x < smallest ? splat<V>(-INFINITE) : y;
  return x < 0 ? splat<V>(NOT_A_NUMBER) : y;
}

VECTOR log1p(V x) {
  V sum = 1 + x, y = log(sum), lost = (x - (sum - 1)) * (1 / sum);
  return sum == 1 ? x : lost == lost ? y + lost : y;
}

}  // namespace m
