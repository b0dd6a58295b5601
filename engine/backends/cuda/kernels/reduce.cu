// A block for each element of the output. x is (outer, length, inner).
template <typename Combine>
__device__ void reduce(const T* x, T* output, i64 length, i64 inner, float result, Combine combine) {
  const T* values = x + blockIdx.x / inner * length * inner + blockIdx.x % inner;
  for (i64 i = threadIdx.x; i < length; i += blockDim.x) result = combine(result, values[i * inner]);
  result = across_block(result, combine);
  if (threadIdx.x == 0) output[blockIdx.x] = result;
}

extern "C" __global__ void reduce_sum(const T* x, T* output, i64 length, i64 inner) {
  reduce(x, output, length, inner, 0.0f, Sum());
}

extern "C" __global__ void reduce_max(const T* x, T* output, i64 length, i64 inner) {
  reduce(x, output, length, inner, -INF, Max());
}
