// The plain matmul of one tile: c = scale a b, perhaps added to c. A block has the tile, and a thread one
// element of it. It uses no tensor cores.

#define TILE 16

template <typename E> struct Strided {
  E* data;
  i64 rows, columns, row_stride, column_stride;
  __device__ bool has(i64 row, i64 column) const { return row < rows && column < columns; }
  __device__ E& at(i64 row, i64 column) const { return data[row * row_stride + column * column_stride]; }
};

// The tile is the `down`-th from the top and the `across`-th from the left. B has `at`, as Strided does.
template <typename B, typename E>
__device__ void multiply_tile(Strided<T> a, B b, Strided<E> c, i64 down, i64 across, float scale, bool accumulate) {
  __shared__ float left[TILE][TILE + 1], right[TILE][TILE + 1];
  int x = threadIdx.x % TILE, y = threadIdx.x / TILE;
  i64 row = down * TILE + x, column = across * TILE + y;
  float sum = 0;
  for (i64 k = 0; k < a.columns; k += TILE) {
    left[y][x] = a.has(row, k + y) ? (float)a.at(row, k + y) : 0.0f;
    right[y][x] = k + x < a.columns && column < c.columns ? (float)b.at(k + x, column) : 0.0f;
    __syncthreads();
    EACH_OF(i, TILE) sum += left[i][x] * right[y][i];
    __syncthreads();
  }
  if (c.has(row, column)) c.at(row, column) = scale * sum + (accumulate ? (float)c.at(row, column) : 0.0f);
}

__device__ inline i64 tiles_in(i64 length) { return (length + TILE - 1) / TILE; }
