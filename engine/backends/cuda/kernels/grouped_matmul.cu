// The plain grouped matmuls; see engine/ops/grouped_matmul.py. No tile spans two groups.

#include "matmul.cuh"
#include "nf4.cuh"

// Each format gives the value in a row and a column of the stacked matrices.
struct InDense {
  Rows<T> weight;
  __device__ float operator()(i64 row, i64 column) const { return weight[row][column]; }
};

struct InNf4 {
  Matrix weight;
  i64 columns;
  __device__ float operator()(i64 row, i64 column) const { return weight.values(row * columns + column)[0]; }
};

struct InMxfp4 {
  Rows<u8> codes, scales;
  __device__ float operator()(i64 row, i64 column) const {
    int code = codes[row][column / 2] >> column % 2 * 4, magnitude = code & 7, exponent = scales[row][column / 32];
    float level = magnitude < 4 ? 0.5f * magnitude : magnitude < 7 ? magnitude - 2.0f : 6.0f;
    return (code & 8 ? -level : level) * __uint_as_float(exponent ? exponent << 23 : 1 << 22);
  }
};

// One group's matrix as the right factor, which is its transpose unless this is the backward pass.
template <typename Format> struct Factor {
  Format values;
  i64 top;
  bool backward;
  __device__ float at(i64 k, i64 n) const { return backward ? values(top + k, n) : values(top + n, k); }
};

__device__ inline Strided<T> rows_of(Rows<T> x, i64 start, i64 stop) {
  return {x[start], stop - start, x.columns, x.stride, 1};
}

// The grid has room for a ragged last tile in every group. A block finds its group by counting their tiles.
template <typename Format>
__device__ void multiply_groups(Rows<T> x, Rows<int> offsets, Rows<T> output, bool backward, Format values) {
  i64 down = blockIdx.x / tiles_in(output.columns), across = blockIdx.x % tiles_in(output.columns);
  for (i64 group = 0; group + 1 < offsets.columns; ++group) {
    i64 start = offsets.data[group], stop = offsets.data[group + 1];
    if (down < tiles_in(stop - start)) {
      Factor<Format> b = {values, group * (backward ? x.columns : output.columns), backward};
      return multiply_tile(rows_of(x, start, stop), b, rows_of(output, start, stop), down, across, 1.0f, true);
    }
    down -= tiles_in(stop - start);
  }
}

extern "C" __global__ void grouped_matmul(Rows<T> x, Rows<int> offsets, Rows<T> output, i64 backward, Rows<T> weight) {
  multiply_groups(x, offsets, output, backward, InDense{weight});
}

extern "C" __global__ void grouped_nf4_matmul(Rows<T> x, Rows<int> offsets, Rows<T> output, i64 backward,
                                              Rows<u8> codes, Rows<u8> scale_codes, Rows<float> tables) {
  Matrix weight = {codes.data, scale_codes.data, tables.data, scale_codes.columns, 0};
  multiply_groups(x, offsets, output, backward, InNf4{weight, backward ? output.columns : x.columns});
}

extern "C" __global__ void grouped_mxfp4_matmul(Rows<T> x, Rows<int> offsets, Rows<T> output, i64 backward,
                                                Rows<u8> codes, Rows<u8> scales) {
  multiply_groups(x, offsets, output, backward, InMxfp4{codes, scales});
}

extern "C" __global__ void grouped_weight_grad(Rows<T> a, Rows<T> b, Rows<int> offsets, Rows<T> output) {
  i64 across = blockIdx.x % tiles_in(b.columns), rest = blockIdx.x / tiles_in(b.columns);
  i64 group = rest / tiles_in(a.columns), start = offsets.data[group], stop = offsets.data[group + 1];
  Strided<T> transposed = {a[start], a.columns, stop - start, 1, a.stride};
  Strided<T> c = rows_of(output, group * a.columns, (group + 1) * a.columns);
  multiply_tile(transposed, rows_of(b, start, stop), c, rest % tiles_in(a.columns), across, 1.0f, false);
}
