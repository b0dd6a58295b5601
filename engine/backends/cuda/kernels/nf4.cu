#include "nf4.cuh"

// A block of threads for each row of the weight.
extern "C" __global__ void dequantise(Rows<T> weight, Stack stack) {
  Matrix matrix = stack.holding(blockIdx.x);
  i64 start = (blockIdx.x - matrix.first_row) * weight.columns;
  PIECES(c, weight.columns) store(weight[blockIdx.x] + c, matrix.values(start + c));
}

// output += x W', straight from the codes. A block of threads for each row of W.
extern "C" __global__ void multiply(Rows<T> x, Rows<T> output, Stack stack) {
  Matrix matrix = stack.holding(blockIdx.x);
  i64 start = (blockIdx.x - matrix.first_row) * x.columns;
  for (i64 row = 0; row < x.rows; ++row) {
    float total = 0;
    PIECES(c, x.columns) {
      Piece<float> weights = matrix.levels(start + c);
      Piece<T> values = load(x[row] + c);
      float sum = 0;
      EACH sum += weights[e] * values[e];
      total += sum * matrix.scale(start + c);
    }
    total = across_block(total, Sum());
    if (threadIdx.x == 0) output[row][blockIdx.x] = output[row][blockIdx.x] + total;
  }
}
