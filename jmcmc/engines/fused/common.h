// What generated code needs on any machine. The includer defines the macros that it uses.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

template <class To, class From> FUNCTION To bitcast(From x) {
  To y;
  MEMCPY(&y, &x, sizeof y);
  return y;
}

#define INFINITE bitcast<f32>(0x7f800000u)
#define NOT_A_NUMBER bitcast<f32>(0x7fc00000u)

// Add `part` to `total`, and leave in `part` what rounding lost (Kahan 1965).
template <class T> FUNCTION void carry(T& total, T& part) {
  const T sum = total + part;
  part = sum - sum == 0 ? part - (sum - total) : T{};
  total = sum;
}

// The compiler would work out a function of a constant itself, and round it another way.
FUNCTION f32 opaque(f32 x) { HIDE_F32(x); return x; }
FUNCTION f64 opaque(f64 x) { HIDE_F64(x); return x; }

namespace m {

#define EXACT(name, c)                               \
  FUNCTION f32 name(f32 x) { return LIBM(c##f)(x); } \
  FUNCTION f64 name(f64 x) { return LIBM(c)(x); }
#define UNARY(name)                                             \
  FUNCTION f32 name(f32 x) { return LIBM(name##f)(opaque(x)); } \
  FUNCTION f64 name(f64 x) { return LIBM(name)(opaque(x)); }
#define BINARY(name)                                                              \
  FUNCTION f32 name(f32 x, f32 y) { return LIBM(name##f)(opaque(x), opaque(y)); } \
  FUNCTION f64 name(f64 x, f64 y) { return LIBM(name)(opaque(x), opaque(y)); }

EXACT(abs, fabs) EXACT(sqrt, sqrt) EXACT(floor, floor) EXACT(ceil, ceil) EXACT(rint, rint)
EXACT(round, round) UNARY(exp2) UNARY(log2) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(cbrt)
BINARY(pow) BINARY(atan2) BINARY(fmod)

FUNCTION f32 fma(f32 a, f32 b, f32 c) { return LIBM(fmaf)(a, b, c); }
FUNCTION f64 fma(f64 a, f64 b, f64 c) { return LIBM(fma)(a, b, c); }

// Unlike C's, these keep a NaN.
template <class T> FUNCTION T maximum(T a, T b) { return a != a ? a : a > b ? a : b; }
template <class T> FUNCTION T minimum(T a, T b) { return a != a ? a : a < b ? a : b; }

}  // namespace m
