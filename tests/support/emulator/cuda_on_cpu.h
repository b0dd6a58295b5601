// Enough of CUDA for our kernels to run on a CPU. A block's threads are fibers. Blocks, warps and
// lanes run in a seeded, shuffled order, and a warp runs alone from one __syncthreads to the next,
// so a missing barrier gives a wrong result.
#undef _FORTIFY_SOURCE  // which would stop a jump to another stack
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define __expf expf

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
// A fiber is made once and resumed with _longjmp, as swapcontext makes a system call.
static jmp_buf scheduler, fibers[1024];
static enum State { RUNNABLE, AT_WARP_BARRIER, AT_BLOCK_BARRIER, EXITED } states[1024];
static void (*thread_body)();

static void suspend(State state) {
  states[threadIdx.x] = state;
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void __syncthreads() { suspend(AT_BLOCK_BARRIER); }
static void __syncwarp() { suspend(AT_WARP_BARRIER); }

static void fiber_loop() {
  for (;;) thread_body(), suspend(EXITED);
}

static void resume_fiber() {
  static bool started[1024];
  static char stacks[1024][1 << 15];
  if (_setjmp(scheduler)) return;
  if (started[threadIdx.x]) _longjmp(fibers[threadIdx.x], 1);
  started[threadIdx.x] = true;
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = {.ss_sp = stacks[threadIdx.x], .ss_size = sizeof stacks[0]};
  makecontext(&fiber, fiber_loop, 0);
  setcontext(&fiber);
}

template <typename E> static E __shfl_xor_sync(unsigned, E x, int distance) {
  static E offered[1024];
  offered[threadIdx.x] = x;
  __syncwarp();
  x = offered[threadIdx.x ^ distance];
  __syncwarp();
  return x;
}

// mma.sync.aligned.m16n8k16.row.col, with each value in the lane and register that PTX's manual gives.
template <typename Half> static void mma(Half, float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  static Half left[1024][8], right[1024][4];
  memcpy(left[threadIdx.x], a, sizeof a), memcpy(right[threadIdx.x], b, sizeof b);
  __syncwarp();
  int lane = threadIdx.x % 32, warp = threadIdx.x - lane;
  for (int i = 0; i < 4; ++i) {
    int row = lane / 4 + 8 * (i / 2), column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k)
      c[i] += left[warp + row % 8 * 4 + k % 8 / 2][k % 2 + row / 8 * 2 + k / 8 * 4] *
              right[warp + column * 4 + k % 8 / 2][k % 2 + k / 8 * 2];
  }
  __syncwarp();
}

// movmatrix.sync.aligned.m8n8.trans.b16: a lane has columns 2 (lane % 4) and the next, of row lane / 4.
static unsigned transposed(unsigned x) {
  static unsigned short offered[1024][2];
  memcpy(offered[threadIdx.x], &x, 4);
  __syncwarp();
  int lane = threadIdx.x % 32, warp = threadIdx.x - lane, row = lane / 4, column = lane % 4 * 2;
  x = offered[warp + column * 4 + row / 2][row % 2] | offered[warp + (column + 1) * 4 + row / 2][row % 2] << 16;
  __syncwarp();
  return x;
}

static unsigned __float_as_uint(float x) { unsigned y; memcpy(&y, &x, 4); return y; }
static float __uint_as_float(unsigned x) { float y; memcpy(&y, &x, 4); return y; }
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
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

static unsigned long long random_state;

static void shuffle(int* order, int count) {
  for (int i = 0; i < count; ++i) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    int other = (random_state >> 33) % (i + 1);
    order[i] = order[other], order[other] = i;
  }
}

// Runs a warp until each lane has exited or waits for the block. Returns false if only some of its
// lanes come to an instruction that needs them all.
static bool run_warp(int first, bool barriers) {
  for (;;) {
    int lanes[32], waiting = 0;
    shuffle(lanes, 32);
    for (int lane : lanes) {
      threadIdx.x = first + lane;
      if (!barriers) thread_body(), states[threadIdx.x] = EXITED;
      else if (states[threadIdx.x] != EXITED) resume_fiber();
      waiting += states[threadIdx.x] == AT_WARP_BARRIER;
    }
    if (waiting < 32) return !waiting;
  }
}

static bool run_block(bool barriers) {
  int threads = blockDim.x, warps[32];
  for (int i = 0; i < threads; ++i) states[i] = RUNNABLE;
  for (int exited = 0; exited < threads;) {
    shuffle(warps, threads / 32);
    for (int i = 0; i < threads / 32; ++i) if (!run_warp(32 * warps[i], barriers)) return false;
    exited = 0;
    for (int i = 0; i < threads; ++i) exited += states[i] == EXITED;
  }
  return true;
}

// Returns what is wrong with the launch, or null.
template <typename... A>
static const char* run_grid(void (*kernel)(A...), int blocks, int threads, bool barriers,
                            void** arguments, size_t* sizes, int count) {
  size_t expected[] = {sizeof(A)...};
  if (count != sizeof...(A) || memcmp(sizes, expected, sizeof expected))
    return "the arguments do not have the sizes of the kernel's parameters";
  static decltype(kernel) function;
  static void** values;
  function = kernel, values = arguments, gridDim.x = blocks, blockDim.x = threads, random_state = 0;
  thread_body = [] { call(function, values, std::index_sequence_for<A...>()); };
  int* order = (int*)calloc(blocks, sizeof(int));
  shuffle(order, blocks);
  bool converged = true;
  for (int i = 0; converged && i < blocks; ++i) blockIdx.x = order[i], converged = run_block(barriers);
  free(order);
  return converged ? nullptr : "only some lanes of a warp reach a shuffle or a matrix instruction";
}
