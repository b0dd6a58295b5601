// Lays adapters' factors in the borders of weights' frames, with zeros around them.
struct Factor { Rows<T> values; i64 row, column; };
struct Border { Rows<T> place; Factor factors[3]; };  // an absent factor has no rows
struct Borders { Border of[22]; };  // a kernel's arguments take 4 KB at most

// Each border has `share` blocks, whose threads take turns at its pieces.
extern "C" __global__ void lay_borders(const __grid_constant__ Borders borders, i64 share) {
  const Border& border = borders.of[blockIdx.x / share];
  int columns = border.place.columns, size = border.place.rows * columns;
  for (int first = (blockIdx.x % share * blockDim.x + threadIdx.x) * N; first < size; first += share * blockDim.x * N) {
    Piece<T> piece = {};
    for (const Factor& factor : border.factors) {
      i64 r = first / columns - factor.row, c = first % columns - factor.column;
      if (0 <= r && r < factor.values.rows && 0 <= c && c < factor.values.columns) piece = load(factor.values[r] + c);
    }
    store(border.place[first / columns] + first % columns, piece);
  }
}
