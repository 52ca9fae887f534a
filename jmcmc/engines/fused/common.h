// What generated code needs on any machine. The includer defines FUNCTION and the LIBM macros.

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

namespace m {

#define UNARY(name, c)                             \
  FUNCTION f32 name(f32 x) { return LIBM(c##f)(x); } \
  FUNCTION f64 name(f64 x) { return LIBM(c)(x); }
#define BINARY(name)                                             \
  FUNCTION f32 name(f32 x, f32 y) { return LIBM(name##f)(x, y); } \
  FUNCTION f64 name(f64 x, f64 y) { return LIBM(name)(x, y); }

UNARY(abs, fabs) UNARY(exp, exp) UNARY(expm1, expm1) UNARY(exp2, exp2) UNARY(log, log)
UNARY(log1p, log1p) UNARY(log2, log2) UNARY(sin, sin) UNARY(cos, cos) UNARY(tan, tan)
UNARY(tanh, tanh) UNARY(sqrt, sqrt) UNARY(cbrt, cbrt) UNARY(floor, floor) UNARY(ceil, ceil)
UNARY(rint, rint) UNARY(round, round) BINARY(pow) BINARY(atan2) BINARY(fmod)

FUNCTION f32 fma(f32 a, f32 b, f32 c) { return LIBM(fmaf)(a, b, c); }
FUNCTION f64 fma(f64 a, f64 b, f64 c) { return LIBM(fma)(a, b, c); }

// Unlike C's, these keep a NaN.
template <class T> FUNCTION T maximum(T a, T b) { return a != a ? a : a > b ? a : b; }
template <class T> FUNCTION T minimum(T a, T b) { return a != a ? a : a < b ? a : b; }

}  // namespace m
