// Thin products of some matrices, taken while each value is in a register. A block has a strip of
// STRIDE columns and a band of rows, so its sums are partial. `add_parts` adds those up, in order.
// thin.py defines the constants, and `compute`, which makes a piece of each matrix from one of each input.
#include "tiles.cuh"

// An absent one has a rank of 0.
struct Thin {
  T* data;
  i64 length, rank, step, rank_step;
  __device__ T at(int i, int r) const { return i < (int)length && r < (int)rank ? data[i * step + r * rank_step] : T{}; }
};

struct Operands {
  Rows<T> inputs[INPUTS], matrices[MATRICES];
  Thin factors[MATRICES];  // for the sums along rows
  Thin lows[MATRICES];  // for the sums down columns
  float *along, *down;  // (strips or bands, MATRICES * RANKS, rows or columns)
  i64 band, constants[CONSTANTS + 1];
};

extern "C" __global__ void __launch_bounds__(WARPS * 32, RESIDENT) thin_products(Operands o) {
  constexpr int TILES = RANKS / 8, SUMS = MATRICES * RANKS;
  // Only addresses are 64 bits wide, as registers are scarce here.
  int rows = o.inputs[0].rows, columns = o.inputs[0].columns, strips = (columns + STRIDE - 1) / STRIDE;
  int strip = blockIdx.x % strips, band = blockIdx.x / strips, c = strip * STRIDE + OWN_COLUMN;
  int first = band * o.band, end = min(first + (int)o.band, rows);

  Piece<T> factors[MATRICES][TILES], x[2][INPUTS];  // a thread has the rows QUAD and QUAD + 8 of a tile
  if (ALONG) EACH_OF(m, MATRICES) EACH_OF(tile, TILES) EACH factors[m][tile][e] = o.factors[m].at(c + e, 8 * tile + QUAD);
  auto exists = [&](int row) { return row < end && c < columns; };
  auto fetch = [&](int row) {
    EACH_OF(h, 2) if (exists(row + 8 * h)) EACH_OF(i, INPUTS) x[h][i] = load(o.inputs[i][row + 8 * h] + c);
  };

  float down[MATRICES][RANKS / 16][N / 2][4] = {};
  fetch(first + QUAD);
  for (int top = first; top < end; top += 16) {
    Piece<T> y[2][MATRICES] = {};
    EACH_OF(h, 2) if (int row = top + QUAD + 8 * h; exists(row)) {
      compute(o.constants, x[h], y[h]);
      if (STORES) EACH_OF(m, MATRICES) store(o.matrices[m][row] + c, y[h][m]);
    }
    fetch(top + 16 + QUAD);  // these loads are under way during the products and the barriers
    if (DOWN) EACH_OF(m, MATRICES) EACH_OF(tile, RANKS / 16) {
      Piece<T> low;
      EACH low[e] = o.lows[m].at(top + threadIdx.x % 4 * 2 + e % 2 + e / 4 * 8, 16 * tile + QUAD + e / 2 % 2 * 8);
      add_transposed_tile(down[m][tile], low, y[0][m], y[1][m]);
    }
    if (!ALONG) continue;
    float along[MATRICES * TILES][4] = {};
    EACH_OF(m, MATRICES) EACH_OF(tile, TILES) add_tile(along[m * TILES + tile], y[0][m], y[1][m], factors[m][tile]);
    finish_tiles(along, [&](int row, int sum, float total) {
      if (top + row < end) o.along[(i64)(strip * SUMS + sum) * rows + top + row] = total;
    });
  }
  if (DOWN && c < columns) EACH_OF(m, MATRICES) EACH_OF(tile, RANKS / 16) EACH_OF(h, 2) {
    Piece<float> sums;
    EACH sums[e] = down[m][tile][e / 2][2 * h + e % 2];
    store(o.down + (i64)(band * SUMS + m * RANKS + 16 * tile + 8 * h + QUAD) * columns + c, sums);
  }
}

// A sum down columns is added to floats. One along rows is scaled, and stored as T.
struct Total {
  Thin output;
  const float* parts;
  i64 count, is_added, scale;
};

struct Totals { Total of[2 * MATRICES]; };

// A thread for each of the `most` values that a total may have.
extern "C" __global__ void add_parts(Totals totals, i64 most) {
  i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x, place = thread % most;
  Total total = {};
  EACH_OF(i, 2 * MATRICES) if (i == thread / most) total = totals.of[i];
  Thin output = total.output;
  if (place >= output.length * output.rank) return;
  float sum = 0;
  _Pragma("unroll 8") for (i64 part = 0; part < total.count; ++part)
    sum += total.parts[part * MATRICES * RANKS * output.length + place];
  i64 at = place % output.length * output.step + place / output.length * output.rank_step;
  if (total.is_added) ((float*)output.data)[at] += sum;
  else output.data[at] = sum * float_from_bits(total.scale);
}
