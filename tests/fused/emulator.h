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
#define HIDE_F32(x) asm("" : "+m"(x))
#define HIDE_F64 HIDE_F32

static struct { int x; } threadIdx, blockIdx;
static ucontext_t scheduler, coroutines[256];
static int lanes, progress;

static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }
static int __popc(unsigned x) { return __builtin_popcount(x); }

struct Barrier { int arrived, round; };
static void meet(Barrier& barrier, int expected) {
  const int round = barrier.round;
  progress++;
  if (++barrier.arrived == expected) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&coroutines[threadIdx.x], &scheduler);
}

static Barrier block, warps[8];
static void __syncthreads() { meet(block, lanes); }
static void __syncwarp(unsigned team) {
  if (!(team >> threadIdx.x % 32 & 1)) abort();
  meet(warps[threadIdx.x / 32], __popc(team));
}

// Each lane of the team offers `x`, and gets what `look` makes of its warp's offers.
template <class T, class F> static auto exchange(unsigned team, T x, F look) {
  static T offers[256];
  offers[threadIdx.x] = x;
  __syncwarp(team);
  auto result = look(offers + threadIdx.x / 32 * 32);
  __syncwarp(team);
  return result;
}

template <class T> static T __shfl_xor_sync(unsigned team, T x, int gap) {
  return exchange(team, x, [=](T* offers) { return offers[threadIdx.x % 32 ^ gap]; });
}

static unsigned lanes_with(unsigned team, int offer, int wanted) {
  return exchange(team, offer, [=](int* offers) {
    unsigned found = 0;
    for (int k = 0; k < 32; k++) found |= unsigned(offers[k] == wanted) << k;
    return found & team;
  });
}
static unsigned __match_any_sync(unsigned team, int x) { return lanes_with(team, x, x); }
static bool __any_sync(unsigned team, bool x) { return lanes_with(team, x, true); }

static void** arguments;
static bool running[256];
static void start_lane();

template <int... k> struct Numbers {};
template <class... P, int... k> static void call(void (*kernel)(P...), Numbers<k...>) {
  kernel((P)arguments[k]...);
}
template <class... P> static void call(void (*kernel)(P...)) {
  call(kernel, Numbers<__integer_pack(sizeof...(P))...>());
  running[threadIdx.x] = false;
}

extern "C" void emulate(void** buffers, int blocks, int threads, int lanes_a_chain) {
  const int stack = 1 << 17;
  char* stacks = (char*)malloc(stack * lanes_a_chain);
  arguments = buffers, lanes = lanes_a_chain;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (int first = 0; first < threads; first += lanes) {
      for (int lane = 0; lane < lanes; lane++) {
        ucontext_t* context = &coroutines[first + lane];
        running[first + lane] = true;
        getcontext(context);
        context->uc_stack = {stacks + lane * stack, 0, stack};
        context->uc_link = &scheduler;
        makecontext(context, start_lane, 0);
      }
      for (int left = lanes, before = -1; left; ) {
        if (progress == before) abort();  // The lanes wait at different barriers.
        before = progress;
        for (threadIdx.x = first; threadIdx.x < first + lanes; threadIdx.x++)
          if (running[threadIdx.x]) {
            swapcontext(&scheduler, &coroutines[threadIdx.x]);
            if (!running[threadIdx.x]) left--, progress++;
          }
      }
    }
  free(stacks);
}
