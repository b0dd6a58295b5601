typedef decltype(T() + T()) Total;  // float, unless T is an integer

// A block for each element of the output. x is (outer, length, inner).
template <typename Combine>
__device__ void reduce(const T* x, T* output, i64 length, i64 inner, bool from_first, Combine combine) {
  const T* values = x + blockIdx.x / inner * length * inner + blockIdx.x % inner;
  Total result = from_first ? (Total)values[0] : 0;
  for (i64 i = threadIdx.x; i < length; i += blockDim.x) result = combine(result, (Total)values[i * inner]);
  result = across_block(result, combine);
  if (threadIdx.x == 0) output[blockIdx.x] = result;
}

extern "C" __global__ void reduce_sum(const T* x, T* output, i64 length, i64 inner) {
  reduce(x, output, length, inner, false, Sum());
}

extern "C" __global__ void reduce_max(const T* x, T* output, i64 length, i64 inner) {
  reduce(x, output, length, inner, true, Max());
}
