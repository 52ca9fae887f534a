// Just enough of CUDA to run a generated kernel on the host. Each lane is a coroutine that runs
// alone until its next barrier, so a missing barrier gives a wrong answer every time.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { int x; } threadIdx, blockIdx;
static ucontext_t scheduler, coroutines[256];
static int lanes;

static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
static void __syncthreads() { swapcontext(&coroutines[threadIdx.x], &scheduler); }
static void __syncwarp(unsigned team) {
  if (!(team >> threadIdx.x & 1) || __builtin_popcount(team) != lanes) abort();
  __syncthreads();
}

template <class T> static T __shfl_xor_sync(unsigned team, T x, int gap) {
  static T offered[256];
  offered[threadIdx.x] = x;
  __syncthreads();
  x = offered[threadIdx.x ^ gap];
  __syncthreads();
  return x;
}

static void** arguments;
static int running;
static void start_lane();

template <int... k> struct Numbers {};
template <class... P, int... k> static void call(void (*kernel)(P...), Numbers<k...>) {
  kernel((P)arguments[k]...);
}
template <class... P> static void call(void (*kernel)(P...)) {
  call(kernel, Numbers<__integer_pack(sizeof...(P))...>());
  running--;
}

extern "C" void emulate(void** buffers, int blocks, int threads, int lanes_a_chain) {
  const int stack = 1 << 17;
  char* stacks = (char*)malloc(stack * lanes_a_chain);
  arguments = buffers, lanes = lanes_a_chain;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (int first = 0; first < threads; first += lanes) {
      for (int lane = 0; lane < lanes; lane++) {
        ucontext_t* context = &coroutines[first + lane];
        getcontext(context);
        context->uc_stack = {stacks + lane * stack, 0, stack};
        context->uc_link = &scheduler;
        makecontext(context, start_lane, 0);
      }
      for (running = lanes; running;) {
        for (threadIdx.x = first; threadIdx.x < first + lanes; threadIdx.x++)
          swapcontext(&scheduler, &coroutines[threadIdx.x]);
        if (running && running != lanes) abort();  // The lanes did not meet at the same barriers.
      }
    }
  free(stacks);
}
