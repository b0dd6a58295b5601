// Writes or adds rows to a table at `index`. There is a block for each index.

extern "C" __global__ void scatter_put(Rows<T> rows, Rows<T> table, Rows<int> index) {
  T* target = table[index.data[blockIdx.x]];
  EACH_VEC(c, rows.columns) store(target + c, load(rows[blockIdx.x] + c));
}

__device__ void add_to(float* target, float x) { atomicAdd(target, x); }

template <typename Half> __device__ void add_to(Half* target, float x) {
  Half seen = *target;
  for (;;) {
    unsigned short found = atomicCAS(&target->bits, seen.bits, Half(seen + x).bits);
    if (found == seen.bits) return;
    seen.bits = found;
  }
}

// Blocks with the same index race, hence the atomics. Padding rows are zeros that all name
// row 0, so skipping zeros spares that row the contention.
extern "C" __global__ void scatter_add(Rows<T> rows, Rows<T> table, Rows<int> index) {
  T* target = table[index.data[blockIdx.x]];
  EACH_VEC(c, rows.columns) {
    Vec<T> x = load(rows[blockIdx.x] + c);
    EACH if (x[e] != 0.0f) add_to(target + c + e, x[e]);
  }
}

// The deterministic version: the first block that has an index adds all of its rows, in their order.
extern "C" __global__ void scatter_add_in_order(Rows<T> rows, Rows<T> table, Rows<int> index) {
  int id = index.data[blockIdx.x];
  for (i64 r = 0; r < blockIdx.x; ++r) if (index.data[r] == id) return;
  EACH_VEC(c, rows.columns) {
    Vec<T> stored = load(table[id] + c);
    float total[N];
    EACH total[e] = stored[e];
    for (i64 r = blockIdx.x; r < rows.rows; ++r) {
      if (index.data[r] != id) continue;
      Vec<T> x = load(rows[r] + c);
      EACH total[e] += x[e];
    }
    EACH stored[e] = total[e];
    store(table[id] + c, stored);
  }
}
