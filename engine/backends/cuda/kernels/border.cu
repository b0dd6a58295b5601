// Lays adapters' factors in the border of a weight's frame, with zeros around them.
struct Factor { Rows<T> values; i64 row, column; };
struct Factors { Factor of[3]; };  // an absent one has no rows

// A thread for each piece of the border.
extern "C" __global__ void lay_border(Rows<T> border, Factors factors) {
  i64 first = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * N;
  i64 row = first / border.columns, column = first % border.columns;
  if (row >= border.rows) return;
  Piece<T> piece = {};
  _Pragma("unroll") for (int i = 0; i < 3; ++i) {
    Factor factor = factors.of[i];
    i64 r = row - factor.row, c = column - factor.column;
    if (0 <= r && r < factor.values.rows && 0 <= c && c < factor.values.columns) piece = load(factor.values[r] + c);
  }
  store(border[row] + column, piece);
}
