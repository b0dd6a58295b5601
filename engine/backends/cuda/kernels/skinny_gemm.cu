// Skinny GEMMs with some matrices, taken while each value is in a register. A block has a strip of
// STRIDE columns and a band of rows, so its sums are partial; `reduce_partials` adds those up, in order.
// skinny_gemm.py defines the constants, and `compute`, which maps a vector of each input to one of each matrix.
#include "tiles.cuh"

// A (length, rank) matrix. An absent one has a rank of 0.
struct Skinny {
  T* data;
  i64 length, rank, stride, rank_stride;
  __device__ T at(int i, int r) const { return i < (int)length && r < (int)rank ? data[i * stride + r * rank_stride] : T{}; }
};

struct Operands {
  Rows<T> inputs[INPUTS], matrices[MATRICES];
  Skinny row_factors[MATRICES];  // for the sums along rows
  Skinny col_factors[MATRICES];  // for the sums down columns
  float *row_sums, *col_sums;  // (strips or bands, MATRICES * RANKS, rows or columns)
  i64 band, constants[CONSTANTS + 1];
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT) skinny_gemm(Operands o) {
  constexpr int TILES = RANKS / 8, SUMS = MATRICES * RANKS;
  // Only addresses are 64 bits wide, as registers are scarce here.
  int rows = o.inputs[0].rows, columns = o.inputs[0].columns, strips = (columns + STRIDE - 1) / STRIDE;
  int strip = blockIdx.x % strips, band = blockIdx.x / strips, c = strip * STRIDE + THREAD_COLUMN;
  int first = band * o.band, end = min(first + (int)o.band, rows);

  Vec<T> row_factors[MATRICES][TILES], x[2][INPUTS];  // a thread has the rows QUAD and QUAD + 8 of a tile
  if (ALONG) EACH_OF(m, MATRICES) EACH_OF(tile, TILES) EACH row_factors[m][tile][e] = o.row_factors[m].at(c + e, 8 * tile + QUAD);
  auto exists = [&](int row) { return row < end && c < columns; };
  auto fetch = [&](int row) {
    EACH_OF(h, 2) if (exists(row + 8 * h)) EACH_OF(i, INPUTS) x[h][i] = load(o.inputs[i][row + 8 * h] + c);
  };

  float col_sums[MATRICES][RANKS / 16][N / 2][4] = {};
  fetch(first + QUAD);
  for (int top = first; top < end; top += 16) {
    Vec<T> y[2][MATRICES] = {};
    EACH_OF(h, 2) if (int row = top + QUAD + 8 * h; exists(row)) {
      compute(o.constants, x[h], y[h]);
      if (STORES) EACH_OF(m, MATRICES) store(o.matrices[m][row] + c, y[h][m]);
    }
    fetch(top + 16 + QUAD);  // these loads are in flight during the GEMMs and the barriers
    if (DOWN) EACH_OF(m, MATRICES) EACH_OF(tile, RANKS / 16) {
      Vec<T> factor;
      EACH factor[e] = o.col_factors[m].at(top + threadIdx.x % 4 * 2 + e % 2 + e / 4 * 8, 16 * tile + QUAD + e / 2 % 2 * 8);
      add_transposed_tile(col_sums[m][tile], factor, y[0][m], y[1][m]);
    }
    if (!ALONG) continue;
    float row_sums[MATRICES * TILES][4] = {};
    EACH_OF(m, MATRICES) EACH_OF(tile, TILES) add_tile(row_sums[m * TILES + tile], y[0][m], y[1][m], row_factors[m][tile]);
    finish_tiles(row_sums, [&](int row, int sum, float total) {
      if (top + row < end) o.row_sums[(i64)(strip * SUMS + sum) * rows + top + row] = total;
    });
  }
  if (DOWN && c < columns) EACH_OF(m, MATRICES) EACH_OF(tile, RANKS / 16) EACH_OF(h, 2) {
    Vec<float> sums;
    EACH sums[e] = col_sums[m][tile][e / 2][2 * h + e % 2];
    store(o.col_sums + (i64)(band * SUMS + m * RANKS + 16 * tile + 8 * h + QUAD) * columns + c, sums);
  }
}

// A sum down columns is added to floats. One along rows is scaled, and stored as T.
struct Total {
  Skinny output;
  const float* parts;
  i64 count, accumulate, scale;
};

struct Totals { Total of[2 * MATRICES]; };

// Adds up the partial sums. Each total has `max_size` threads, one for each value that it may have.
extern "C" __global__ void reduce_partials(Totals totals, i64 max_size) {
  i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, index = thread % max_size;
  Total total = {};
  EACH_OF(i, 2 * MATRICES) if (i == thread / max_size) total = totals.of[i];
  Skinny output = total.output;
  if (index >= output.length * output.rank) return;
  float sum = 0;
  _Pragma("unroll 8") for (i64 part = 0; part < total.count; ++part)
    sum += total.parts[part * MATRICES * RANKS * output.length + index];
  i64 at = index % output.length * output.stride + index / output.length * output.rank_stride;
  if (total.accumulate) ((float*)output.data)[at] += sum;
  else output.data[at] = sum * float_from_bits(total.scale);
}
