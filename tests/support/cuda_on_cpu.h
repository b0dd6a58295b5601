// Enough of CUDA for our kernels to run on a CPU: a block's threads are fibers that take turns,
// switching only at barriers. It checks arithmetic and indexing; it cannot show a race.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <utility>
#include <vector>

#define __device__
#define __global__
#define __shared__ static
#define __expf expf

static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, fibers[1024];

static void __syncthreads() { swapcontext(&fibers[threadIdx.x], &scheduler); }

static float __shfl_xor_sync(unsigned, float x, int distance) {
  static float offered[1024];
  offered[threadIdx.x] = x;
  __syncthreads();
  x = offered[threadIdx.x ^ distance];
  __syncthreads();
  return x;
}

static unsigned __float_as_uint(float x) { unsigned y; memcpy(&y, &x, 4); return y; }
static float __uint_as_float(unsigned x) { float y; memcpy(&y, &x, 4); return y; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static void atomicAdd(float* target, float x) { *target += x; }

static unsigned short atomicCAS(unsigned short* target, unsigned short expected, unsigned short x) {
  unsigned short found = *target;
  if (found == expected) *target = x;
  return found;
}

template <typename... A, size_t... I>
static void call(void (*kernel)(A...), void** arguments, std::index_sequence<I...>) {
  kernel(*(A*)arguments[I]...);
}

// Returns whether the arguments have the sizes of the kernel's parameters.
template <typename... A>
static bool run_grid(void (*kernel)(A...), int blocks, int threads, bool barriers, void** arguments,
                     size_t* sizes, int count) {
  if (std::vector<size_t>{sizeof(A)...} != std::vector<size_t>(sizes, sizes + count)) return false;
  static decltype(kernel) function;
  static void** values;
  static bool finished[1024];
  static char stacks[1024][1 << 15];
  function = kernel, values = arguments, blockDim.x = threads;
  void (*body)() = [] {
    call(function, values, std::index_sequence_for<A...>());
    finished[threadIdx.x] = true;
  };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      if (!barriers) { body(); continue; }
      ucontext_t* fiber = &fibers[threadIdx.x];
      getcontext(fiber);
      fiber->uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = sizeof stacks[0]};
      fiber->uc_link = &scheduler;
      makecontext(fiber, body, 0);
      finished[threadIdx.x] = false;
    }
    for (bool running = barriers; running;) {
      running = false;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        if (!finished[threadIdx.x]) running = true, swapcontext(&scheduler, &fibers[threadIdx.x]);
    }
  }
  return true;
}
