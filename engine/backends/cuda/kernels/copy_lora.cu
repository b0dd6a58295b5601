// Copies LoRA factors into the padding of their base weights, with zeros around them.
struct Factor { Rows<T> values; i64 row, column; };
struct Copy { Rows<T> target; Factor factors[3]; };  // an absent factor has no rows
struct Copies { Copy of[22]; };  // a kernel's arguments take 4 KB at most

// Each copy has `blocks` blocks, whose threads stride over its vectors.
extern "C" __global__ void copy_lora(const __grid_constant__ Copies copies, i64 blocks) {
  const Copy& copy = copies.of[blockIdx.x / blocks];
  int columns = copy.target.columns, size = copy.target.rows * columns;
  for (int first = (blockIdx.x % blocks * blockDim.x + threadIdx.x) * N; first < size; first += blocks * blockDim.x * N) {
    Vec<T> vec = {};
    for (const Factor& factor : copy.factors) {
      i64 r = first / columns - factor.row, c = first % columns - factor.column;
      if (0 <= r && r < factor.values.rows && 0 <= c && c < factor.values.columns) vec = load(factor.values[r] + c);
    }
    store(copy.target[first / columns] + first % columns, vec);
  }
}
