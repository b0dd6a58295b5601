// Matmuls on the tensor cores, straight from registers. They need Ampere, a 16-bit T, and N of 8.
//
// A warp multiplies 16 rows of one matrix by 8 rows of another, over 32 columns at a time. The four
// lanes of a quad hold a vector each of the same rows. A sum does not depend on the order of its
// columns, so the vectors go to the instruction as they were loaded, with no shuffling.

constexpr int WARPS = 8, STRIDE = WARPS * 4 * N;  // a block's warps stride over the columns

#define QUAD ((int)threadIdx.x % 32 / 4)
#define THREAD_COLUMN ((int)threadIdx.x / 32 * 4 * N + (int)threadIdx.x % 4 * N)

#ifdef __CUDA_ARCH__  // the tests supply their own
#define MMA(type)                                                                       \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

__device__ void mma(bf16, float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { MMA("bf16"); }
__device__ void mma(f16, float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { MMA("f16"); }

// Transposes 8 x 8 values, of which each lane holds two.
__device__ unsigned transposed(unsigned x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(x) : "r"(x));
  return x;
}
#endif

__device__ unsigned pair(Vec<T> x, int e) { return x[e].bits | (unsigned)x[e + 1].bits << 16; }

// Accumulates a tile. `upper`, `lower`: the first matrix's rows QUAD, QUAD + 8. `other`: the second's row QUAD.
__device__ void add_tile(float (&sums)[4], Vec<T> upper, Vec<T> lower, Vec<T> other) {
  EACH_OF(half, 2) {
    int e = 4 * half;
    unsigned a[] = {pair(upper, e), pair(lower, e), pair(upper, e + 2), pair(lower, e + 2)};
    unsigned b[] = {pair(other, e), pair(other, e + 2)};
    mma(T(), sums, a, b);
  }
}

// Accumulates over the 16 rows instead, against a 16 x 16 factor that `other` holds in mma's layout.
// sums[e / 2] gets columns e and e + 1 of the thread's vector, times the factor's rows QUAD and QUAD + 8.
__device__ void add_transposed_tile(float (&sums)[N / 2][4], Vec<T> other, Vec<T> upper, Vec<T> lower) {
  unsigned a[] = {pair(other, 0), pair(other, 2), pair(other, 4), pair(other, 6)};
  EACH_OF(i, N / 2) {
    unsigned b[] = {transposed(pair(upper, 2 * i)), transposed(pair(lower, 2 * i))};
    mma(T(), sums[i], a, b);
  }
}

// Adds up the warps' tiles, and calls `put` once with each row of the first matrix, row of the
// second, and their dot product.
template <int TILES, typename Put> __device__ void finish_tiles(const float (&sums)[TILES][4], Put put) {
  __shared__ float per_warp[WARPS][TILES * 8][20];  // spare columns spread a warp over the banks
  __syncthreads();  // slower threads may still be reading an earlier call's values
  EACH_OF(tile, TILES) EACH_OF(i, 4)
    per_warp[threadIdx.x / 32][tile * 8 + threadIdx.x % 4 * 2 + i % 2][QUAD + i / 2 * 8] = sums[tile][i];
  __syncthreads();
  for (int i = threadIdx.x; i < TILES * 8 * 16; i += WARPS * 32) {
    float total = 0;
    EACH_OF(warp, WARPS) total += per_warp[warp][i / 16][i % 16];
    put(i % 16, i / 16, total);
  }
}
