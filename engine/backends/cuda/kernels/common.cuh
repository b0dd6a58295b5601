// Definitions that all kernels share. Values are stored as T and computed as float, N at a time;
// the back end defines T and N for each kernel from its operands' type and alignment.
// No header is included, so NVRTC alone compiles everything.

typedef long long i64;
typedef unsigned char u8;

struct bf16 {
  unsigned short bits;

  bf16() = default;

  __device__ bf16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    unsigned wide = __float_as_uint(x);  // to nearest, ties to even
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }

  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

struct f16 {
  unsigned short bits;

  f16() = default;

#ifdef __CUDA_ARCH__
  __device__ f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }

  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#else  // compiled for a CPU, by the tests
  f16(float x) { *(_Float16*)&bits = x; }
  operator float() const { return *(const _Float16*)&bits; }
#endif
};

__device__ inline float float_from_bits(i64 word) { return __uint_as_float((unsigned)word); }
__device__ inline float round_to_bfloat16(float x) { return bf16(x); }
__device__ inline float round_to_float16(float x) { return f16(x); }

#define INF __uint_as_float(0x7f800000)
#define EACH_OF(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define EACH EACH_OF(e, N)
#define THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
// The block's threads stride over the N-wide vectors of a row.
#define EACH_VEC(c, width) for (i64 c = threadIdx.x * N; c < (width); c += blockDim.x * N)

// A vector of N consecutive elements, aligned so that the compiler moves them 16 bytes at a time.
template <typename E> struct alignas(sizeof(E) * N < 16 ? sizeof(E) * N : 16) Vec {
  E v[N];
  __device__ E& operator[](int e) { return v[e]; }
};

template <typename E> __device__ Vec<E> load(const E* p) { return *(const Vec<E>*)p; }
template <typename E> __device__ void store(E* p, Vec<E> x) { *(Vec<E>*)p = x; }

// An array argument. A vector is one row; an absent argument has no data.
template <typename E> struct Rows {
  E* data;
  i64 stride, rows, columns;
  __device__ E* operator[](i64 row) const { return data + row * stride; }
};

struct Seq { int first_query, queries, first_key, keys; };  // a row of attention's seq_offsets
struct Chunk { int first, tokens, source, target, tree_size; };  // a row of a recurrent op's table

__device__ inline Chunk chunk_at(Rows<int> chunks, i64 number) { return *(Chunk*)chunks[number]; }

struct Sum { template <typename E> __device__ E operator()(E a, E b) const { return a + b; } };
struct Max { template <typename E> __device__ E operator()(E a, E b) const { return a > b || a != a ? a : b; } };

// Combines one value from each lane, and gives every lane the result.
template <typename E, typename Combine> __device__ E across_warp(E x, Combine combine) {
  for (int distance = 16; distance; distance /= 2) x = combine(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

// Combines one value from each thread of a block, which must consist of whole warps.
template <typename E, typename Combine> __device__ E across_block(E x, Combine combine) {
  __shared__ E per_warp[32];
  x = across_warp(x, combine);
  __syncthreads();  // slower threads may still be reading an earlier call's values
  if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = x;
  __syncthreads();
  x = per_warp[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) x = combine(x, per_warp[warp]);
  return x;
}

template <typename E> __device__ E choose(bool condition, E a, E b) { return condition ? a : b; }

__device__ inline unsigned hash_mix(unsigned bits, unsigned word) {
  bits ^= word * 0x9e3779b9;
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

__device__ inline int noise(int a, int b, int c) { return hash_mix(hash_mix(hash_mix(0, a), b), c) >> 8; }
