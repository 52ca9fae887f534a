// Mathematical functions for the host. Each gives the same bits on a scalar as on a vector.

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
#if defined(__FMA__) && !defined(__clang__)
  if constexpr (sizeof(V) == 16 && SINGLE) return __builtin_ia32_vfmaddps(a, b, c);
  if constexpr (sizeof(V) == 16 && !SINGLE) return __builtin_ia32_vfmaddpd(a, b, c);
  if constexpr (sizeof(V) == 32 && SINGLE) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (sizeof(V) == 32 && !SINGLE) return __builtin_ia32_vfmaddpd256(a, b, c);
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64 && SINGLE) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  if constexpr (sizeof(V) == 64 && !SINGLE) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#elif defined(__FMA__)
  if constexpr (sizeof(V) >= 16) {
    if constexpr (SINGLE) asm("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    else asm("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
  }
#elif defined(__aarch64__)
  if constexpr (sizeof(V) == 16) {
    if constexpr (SINGLE) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    else asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#endif
  EACH(V, fma(a[k], b[k], c[k]));
}

// a b + c, in one instruction where there is one. The compiler itself never fuses the two, since it
// would do so in one copy of an expression and not in another.
template <class X> FUNCTION X muladd(X a, X b, X c) {
#if defined(__FMA__) || defined(__aarch64__)
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

// a x + b, for two constants.
VECTOR line(V x, f64 a, f64 b) { return muladd(x, splat<V>(a), splat<V>(b)); }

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
  n = line(x, 1.44269504088896340736, ROUNDER<T>) - ROUNDER<T>;
  V r = muladd(n, splat<V>(-LOG2_LOW<T>), muladd(n, splat<V>(-LOG2_HIGH<T>), x)), square = r * r;
  // Taylor's series, as |r| < 0.35, in an order with short chains of dependent instructions.
  V high = muladd(line(r, 1. / 5040, 1. / 720), square, line(r, 1. / 120, 1. / 24));
  if constexpr (!SINGLE) {
    V tail = line(r, 1. / 6227020800, 1. / 479001600);
    tail = muladd(tail, square, line(r, 1. / 39916800, 1. / 3628800));
    high = muladd(muladd(tail, square, line(r, 1. / 362880, 1. / 40320)), square * square, high);
  }
  return muladd(high, square * square, muladd(line(r, 1. / 6, 0.5), square, r));
}

VECTOR exp(V x) {
  V n, rest = split_exp(x, n);
  return abs(x) > EXP_LIMIT<T> ? (x > 0 ? splat<V>(INFINITE) : V{}) : scale(1 + rest, n);
}

VECTOR expm1(V x) {
  V n, rest = split_exp(x, n), power = scale(splat<V>(1), n);
  return abs(x) > 40 ? exp(x) - 1 : x == 0 ? x : muladd(rest, power, power - 1);
}

VECTOR tanh(V x) {
  V grown = expm1(2 * abs(x));
  return with_sign(abs(x) > 20 ? splat<V>(1) : grown / (grown + 2), x);
}

template <class T> constexpr T SMALLEST = SINGLE ? 0x1p-126 : 0x1p-1022;  // XLA takes less for zero.

// With x = 2^n (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s) = f - s (f - 2 s²/3 - ...).
VECTOR log_of_normal(V x) {
  Bits<V> power = ((Bits<V>)x - (Bits<V>)splat<V>(0.70710678118654752440)) >> FRACTION_BITS<T>;
  V f = (V)((Bits<V>)x - (power << FRACTION_BITS<T>)) - 1;
  V n = (V)(power + (Bits<V>)splat<V>(ROUNDER<T>)) - ROUNDER<T>;
  V s = f / (2 + f), z = s * s, square = z * z, series = line(z, 2. / 9, 2. / 7);
  if constexpr (!SINGLE) {
    V tail = muladd(line(z, 2. / 21, 2. / 19), square, line(z, 2. / 17, 2. / 15));
    series = muladd(muladd(tail, square, line(z, 2. / 13, 2. / 11)), square, series);
  }
  series = muladd(series, square, line(z, 2. / 5, 2. / 3));
  V rest = muladd(s, muladd(-series, z, f), n * -LOG2_LOW<T>);
  return muladd(n, splat<V>(LOG2_HIGH<T>), f - rest);
}

VECTOR log(V x) {
  V y = x < T(INFINITE) ? log_of_normal(x) : x;
  y = x < SMALLEST<T> ? splat<V>(-INFINITE) : y;
  return x < 0 ? splat<V>(NOT_A_NUMBER) : y;
}

// What rounding 1 + x took from the logarithm. A rough reciprocal will do, if it is right at 1.
VECTOR log1p_correction(V x, V sum) {
  return (x - (sum - 1)) * (V)(2 * (Bits<V>)splat<V>(1) - (Bits<V>)sum);
}

VECTOR log1p(V x) {
  V sum = 1 + x, y = log(sum), lost = log1p_correction(x, sum);
  return sum == 1 ? x : lost == lost ? y + lost : y;
}

// On scalars, the C library's versions of these would round differently. A branch takes the usual
// arguments past the special cases.
template <class T> FUNCTION auto alone(T x) { return splat<Vector<T, 16 / sizeof x>>(x); }

template <class T> FUNCTION T scalar_exp(T x) {
  using V = decltype(alone(x));
  if (__builtin_expect(!(abs(x) < 80), 0)) return exp(alone(x))[0];
  V n, rest = split_exp(alone(x), n);
  return ((V)((Bits<V>)(1 + rest) + ((Bits<V>)(n + ROUNDER<T>) << FRACTION_BITS<T>)))[0];
}

template <class T> FUNCTION T scalar_log(T x) {
  if (__builtin_expect(!(x >= SMALLEST<T> && x < T(INFINITE)), 0)) return log(alone(x))[0];
  return log_of_normal(alone(x))[0];
}

template <class T> FUNCTION T scalar_log1p(T x) {
  if (__builtin_expect(!(x > -1 && x < T(1e30) && x != 0), 0)) return log1p(alone(x))[0];
  return (log_of_normal(alone(1 + x)) + log1p_correction(alone(x), alone(1 + x)))[0];
}

#define ON_SCALARS(name, value)                                       \
  SUBROUTINE __attribute__((const)) f32 name(f32 x) { return value; } \
  SUBROUTINE __attribute__((const)) f64 name(f64 x) { return value; }
ON_SCALARS(exp, scalar_exp(x))
ON_SCALARS(log, scalar_log(x))
ON_SCALARS(expm1, expm1(alone(x))[0])
ON_SCALARS(log1p, scalar_log1p(x))
ON_SCALARS(tanh, tanh(alone(x))[0])

}  // namespace m
