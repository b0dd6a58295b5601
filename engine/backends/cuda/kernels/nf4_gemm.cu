#include "nf4.cuh"
#include "tiles.cuh"

constexpr int TILES = 4, TOKENS = 8 * TILES;

// output += x W', dequantizing in registers. A block has 16 rows of W, all of one part, and TOKENS
// rows of x. Blocks that share rows of W are neighbours, so that they find them in the cache.
extern "C" __global__ void multiply_tiles(Rows<T> x, Rows<T> output, Nf4Weight parts) {
  i64 groups = (x.rows + TOKENS - 1) / TOKENS;
  i64 token = blockIdx.x % groups * TOKENS, row = blockIdx.x / groups * 16;
  Matrix matrix = parts.part_of(row);
  i64 start = (row + QUAD - matrix.first_row) * x.columns;
  float sums[TILES][4] = {};
  _Pragma("unroll 2") for (i64 base = 0; base < x.columns; base += STRIDE) {
    i64 c = base + THREAD_COLUMN;
    Vec<T> upper = {}, lower = {};
    if (c < x.columns) upper = matrix.values(start + c), lower = matrix.values(start + 8 * x.columns + c);
    EACH_OF(tile, TILES) {
      if (token + 8 * tile >= x.rows) break;
      i64 x_row = token + 8 * tile + QUAD;
      add_tile(sums[tile], upper, lower, x_row < x.rows && c < x.columns ? load(x[x_row] + c) : Vec<T>{});
    }
  }
  finish_tiles(sums, [&](int r, int t, float total) {
    if (token + t < x.rows) output[token + t][row + r] = output[token + t][row + r] + total;
  });
}
