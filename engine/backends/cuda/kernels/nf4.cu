#include "nf4.cuh"

// Dequantizes an NF4 weight. There is a block of threads for each of its rows.
extern "C" __global__ void dequantize(Rows<T> weight, Nf4Weight parts) {
  Matrix matrix = parts.part_of(blockIdx.x);
  i64 start = (blockIdx.x - matrix.first_row) * weight.columns;
  EACH_VEC(c, weight.columns) store(weight[blockIdx.x] + c, matrix.values(start + c));
}

// output += x W', straight from the codes. A block of threads for each row of W.
extern "C" __global__ void multiply(Rows<T> x, Rows<T> output, Nf4Weight parts) {
  Matrix matrix = parts.part_of(blockIdx.x);
  i64 start = (blockIdx.x - matrix.first_row) * x.columns;
  for (i64 row = 0; row < x.rows; ++row) {
    float total = 0;
    EACH_VEC(c, x.columns) {
      Vec<float> weights = matrix.levels(start + c);
      Vec<T> values = load(x[row] + c);
      float sum = 0;
      EACH sum += weights[e] * values[e];
      total += sum * matrix.scale(start + c);
    }
    total = across_block(total, Sum());
    if (threadIdx.x == 0) output[row][blockIdx.x] = output[row][blockIdx.x] + total;
  }
}
