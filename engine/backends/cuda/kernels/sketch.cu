// Kernels that the autotuner uses to compare results. The grid's threads stride over a matrix's elements.

#define ELEMENTS(i, x) for (i64 i = THREAD; i < x.rows * x.columns; i += (i64)gridDim.x * blockDim.x)

extern "C" __global__ void fill(Rows<T> x, float value) {
  ELEMENTS(i, x) x[i / x.columns][i % x.columns] = value;
}

// Uniform, with a variance of 1.
extern "C" __global__ void randomize(Rows<T> x, i64 seed) {
  ELEMENTS(i, x) x[i / x.columns][i % x.columns] = (noise(seed, i, 0) * 0x1p-24f - 0.5f) * 3.4641f;
}

// Each thread's sum, in which an element's sign depends on its index alone.
extern "C" __global__ void sketch(Rows<T> x, float* sums) {
  float sum = 0;
  ELEMENTS(i, x) sum += (hash_mix(0, i) & 1 ? 1.0f : -1.0f) * x[i / x.columns][i % x.columns];
  sums[THREAD] = sum;
}
