// Arrays, for when each vector holds W chains. An address is one for all of them, or one for each.

FUNCTION int at(int where, int) { return where; }
FUNCTION int at(Vector<i32, W> where, int k) { return where[k]; }
FUNCTION bool any(Mask mask) { return across(mask, [](auto a, auto b) { return a | b; }); }

// XLA's buffers have a row for each chain. Spare elements of a vector repeat the last chain.
template <class T, i64 size> struct Rows {
  T* start;
  int count;
  T& of(int k, int i) const { return start[(k < count ? k : count - 1) * size + i]; }
};

template <int, class T, i64 size, class I>
__attribute__((noinline)) static Vector<T, W> load(Rows<T, size> array, I where) {
  using V = Vector<T, W>;
  EACH(V, array.of(k, at(where, k)));
}
template <int, class T, i64 size, class I>
FUNCTION void store(Rows<T, size> array, I where, Vector<T, W> x) {
#pragma GCC unroll 4
  for (int k = W - 1; k >= 0; k--) array.of(k, at(where, k)) = x[k];
}

// Scratch arrays have the chains side by side.
template <class T> struct Packed { T* start; };

template <int, class T> FUNCTION Vector<T, W> load(Packed<T> array, int i) {
  return load<W>(array.start, i * W);
}
template <int, class T> FUNCTION Vector<T, W> load(Packed<T> array, Vector<i32, W> where) {
  return load<W>(array.start, where * W + load<W>(COUNTING, 0));
}
template <int, class T> FUNCTION void store(Packed<T> array, int i, Vector<T, W> x) {
  store<W>(array.start, i * W, x);
}
template <int, class T> FUNCTION void store(Packed<T> array, Vector<i32, W> where, Vector<T, W> x) {
  store<W>(array.start, where * W + load<W>(COUNTING, 0), x);
}

template <class T> FUNCTION Vector<T, W> element(Packed<T> array, int i) {
  return load<W>(array, i);
}
template <class T> FUNCTION Vector<T, W> element(T* array, int i) {
  return splat<Vector<T, W>>(array[i]);
}

template <class T, class V> FUNCTION void add(Packed<T> array, i32* places, int i, V x) {
  if (places[i] >= 0)
    store<W>(array, places[i], element(array, places[i]) + convert<Vector<T, W>>(x));
}
template <class T, class V> FUNCTION void add(Packed<T> array, Packed<i32> places, int i, V x) {
  for (int k = 0; k < W; k++)
    if (i32 place = places.start[i * W + k]; place >= 0) array.start[place * W + k] += x[k];
}

#undef COPY
#undef FILL
#undef ACCUMULATE
#define COPY(to, from, n) REPEAT(i, n) store<W>(to, i, element(from, i))
#define FILL(array, value, n) fill<W, n * W>(array.start, value)
#define ACCUMULATE(array, places, amounts, n) \
  REPEAT(i, n) add(array, places, i, element(amounts, i))
