// The plain matmul, for a GPU on which cuBLAS fails the self-check: c = scale a b, perhaps
// added to c. A block has a tile of c, and a thread one element of it. It uses no tensor cores.

#define TILE 16

template <typename E> struct Strided {
  E* data;
  i64 rows, columns, row_stride, column_stride;
  __device__ bool has(i64 row, i64 column) const { return row < rows && column < columns; }
  __device__ E& at(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
};

template <typename E> __device__ void multiply_tile(Strided<T> a, Strided<T> b, Strided<E> c, float scale, bool accumulate) {
  __shared__ float left[TILE][TILE + 1], right[TILE][TILE + 1];
  int x = threadIdx.x % TILE, y = threadIdx.x / TILE;
  i64 tiles = (c.rows + TILE - 1) / TILE;
  i64 row = blockIdx.x % tiles * TILE + x, column = blockIdx.x / tiles * TILE + y;
  float sum = 0;
  for (i64 k = 0; k < a.columns; k += TILE) {
    left[y][x] = a.has(row, k + y) ? (float)a.at(row, k + y) : 0.0f;
    right[y][x] = b.has(k + x, column) ? (float)b.at(k + x, column) : 0.0f;
    __syncthreads();
    EACH_OF(i, TILE) sum += left[i][x] * right[y][i];
    __syncthreads();
  }
  if (c.has(row, column)) c.at(row, column) = scale * sum + (accumulate ? (float)c.at(row, column) : 0.0f);
}

extern "C" __global__ void matmul(Strided<T> a, Strided<T> b, Strided<T> c, float scale, i64 accumulate) {
  multiply_tile(a, b, c, scale, accumulate);
}

extern "C" __global__ void matmul_to_float(Strided<T> a, Strided<T> b, Strided<float> c, float scale, i64 accumulate) {
  multiply_tile(a, b, c, scale, accumulate);
}
