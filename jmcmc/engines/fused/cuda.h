// The prelude for CUDA: one chain is LANES threads. A block is one warp, or else one chain.

#define FUNCTION static __device__ __forceinline__
#define SUBROUTINE FUNCTION
#define LIBM(name) ::name
#define MEMCPY memcpy
#ifdef __CUDA_ARCH__
#define HIDE_F32(x) asm("" : "+f"(x))
#define HIDE_F64(x) asm("" : "+d"(x))
#endif
#include "common.h"

constexpr int BLOCK = LANES < 32 ? 32 : LANES, CHAINS_A_BLOCK = BLOCK / LANES;

// The arrays of neighbouring chains are interleaved, so that a warp touches consecutive words.
template <class T, class Offset, Offset stride> struct Strided {
  T* start;
  __device__ __forceinline__ T& operator[](int i) const { return start[i * stride]; }
};

#define PLACE                                                                   \
  const int lane = threadIdx.x % LANES, slot = threadIdx.x / LANES;             \
  const i64 chain = i64(blockIdx.x) * CHAINS_A_BLOCK + slot;                    \
  const u32 team = LANES < 32 ? ((1u << LANES % 32) - 1) << slot * LANES : ~0u; \
  if (chain >= CHAINS) return

#define GOING true
#define SYNC() synchronize(team)
#define PARALLEL(i, n) \
  in_turns<n>(lane, [&](const int i) __attribute__((always_inline))
#define END_PARALLEL )
#define REPEAT(i, n) for (int i = 0; i < n; i++)
#define FILL(array, value, n) \
  SYNC(); PARALLEL(i, n) { array[i] = value; } END_PARALLEL; SYNC()
#define COPY(to, from, n) FILL(to, from[i], n)
#define ACCUMULATE(array, places, amounts, n) accumulate(array, places, amounts, n, lane, team)
#define ACROSS(T, total, part, merged) \
  total = across(part, team, [](T a, T b) { return T(merged); })

FUNCTION void synchronize(u32 team) {
  if (LANES > 32) __syncthreads();
  else if (LANES > 1) __syncwarp(team);
}

// The turns in which all lanes have work have no branch, so their loads can be in flight together.
template <int n, class F> FUNCTION void in_turns(int lane, F body) {
  constexpr int whole = n / LANES;
#pragma unroll 4
  for (int turn = 0; turn < whole; turn++) body(turn * LANES + lane);
  if (lane < n % LANES) body(whole * LANES + lane);
}

// One word for each warp, which all sums share.
FUNCTION u64* warp_totals() {
  __shared__ u64 words[BLOCK / 32];
  return words;
}

// Every lane gets the same bits, and so takes the same branches.
template <class T, class F> FUNCTION T across(T x, u32 team, F merge) {
#pragma unroll
  for (int gap = 1; gap < LANES && gap < 32; gap *= 2)
    x = merge(x, T(__shfl_xor_sync(team, +x, gap)));
  if (LANES > 32) {
    T* warps = (T*)warp_totals();
    __syncthreads();
    warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = warps[0];
#pragma unroll
    for (int warp = 1; warp < BLOCK / 32; warp++) x = merge(x, warps[warp]);
  }
  return x;
}

// One warp adds the amounts. Lanes that hit the same place take turns: atomics would make the
// order of additions, and so the result, differ from run to run.
template <class A, class P, class B>
FUNCTION void accumulate(A array, P places, B amounts, int n, int lane, u32 team) {
  synchronize(team);
  for (int first = 0; first < n && lane < 32; first += LANES < 32 ? LANES : 32) {
    const int i = first + lane, place = i < n ? places[i] : -1;
    const auto amount = amounts[i < n ? i : 0];
    const u32 earlier = LANES == 1 ? 0 : __match_any_sync(team, place) & ((1u << threadIdx.x) - 1);
    int wait = place < 0 ? -1 : __popc(earlier);
    do {
      if (wait-- == 0) array[place] += amount;
      if (LANES > 1) __syncwarp(team);
    } while (LANES > 1 && __any_sync(team, wait >= 0));
  }
  synchronize(team);
}

namespace m {

UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(rsqrt)

template <class T> FUNCTION T muladd(T a, T b, T c) { return fma(a, b, c); }

// These do not depend on the order of their operands, even for zeros of both signs.
#ifdef __CUDA_ARCH__
FUNCTION f32 maximum(f32 a, f32 b) { return a != a || b != b ? NOT_A_NUMBER : fmaxf(a, b); }
FUNCTION f32 minimum(f32 a, f32 b) { return a != a || b != b ? NOT_A_NUMBER : fminf(a, b); }
FUNCTION f64 maximum(f64 a, f64 b) { return a != a || b != b ? NOT_A_NUMBER : fmax(a, b); }
FUNCTION f64 minimum(f64 a, f64 b) { return a != a || b != b ? NOT_A_NUMBER : fmin(a, b); }
#endif

}  // namespace m
