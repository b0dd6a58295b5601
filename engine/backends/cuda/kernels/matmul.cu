// The plain matmul, for a GPU on which cuBLAS fails the self-check.

#include "matmul.cuh"

extern "C" __global__ void matmul(Strided<T> a, Strided<T> b, Strided<T> c, float scale, i64 accumulate) {
  multiply_tile(a, b, c, blockIdx.x % tiles_in(c.rows), blockIdx.x / tiles_in(c.rows), scale, accumulate);
}

extern "C" __global__ void matmul_to_float(Strided<T> a, Strided<T> b, Strided<float> c, float scale, i64 accumulate) {
  multiply_tile(a, b, c, blockIdx.x % tiles_in(c.rows), blockIdx.x / tiles_in(c.rows), scale, accumulate);
}
