// The prelude for the host: one chain is one thread, and a parallel loop works on vectors.

#define FUNCTION static inline __attribute__((always_inline))
#define SUBROUTINE static __attribute__((noinline))
#define LIBM(name) __builtin_##name
#define MEMCPY __builtin_memcpy
#if defined(__x86_64__)
#define HIDE_F32(x) asm("" : "+x"(x))
#elif defined(__aarch64__)
#define HIDE_F32(x) asm("" : "+w"(x))
#else
#define HIDE_F32(x) asm("" : "+m"(x))
#endif
#define HIDE_F64 HIDE_F32
#include "common.h"

// A kernel leaves its long loops once `stops` differs from `seen`.
#define KERNEL(name) \
  void name(char** buffers, const i64* rows, char* scratch, int count, const int* stops, int seen)
#define GOING __builtin_expect(__atomic_load_n(stops, __ATOMIC_RELAXED) == seen, 1)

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

#include "functions.h"
