// Weights in NF4; engine/ops/nf4.py gives the layout. N divides a block, so a thread's values share
// one scale. The tables are a kilobyte that every thread reads, so they stay in the L1 cache.

constexpr int BLOCK = 64, SCALE_LEVELS = 16, OFFSET = 272, GROUP_SCALES = 273;

struct alignas((N + 1) / 2) Pairs { u8 v[(N + 1) / 2]; };

// The N values from `first` on, without their scale.
__device__ Piece<float> levels(Rows<u8> codes, Rows<float> numbers, i64 first) {
  Pairs pairs = *(const Pairs*)(codes.data + first / 2);
  Piece<float> values;
  EACH values[e] = numbers.data[pairs.v[e / 2] >> ((N == 1 ? first : e) % 2 ? 0 : 4) & 15];
  return values;
}

__device__ float scale(Rows<u8> scale_codes, Rows<float> numbers, i64 first) {
  unsigned block = first / BLOCK, group = block / (unsigned)scale_codes.columns;
  float level = numbers.data[SCALE_LEVELS + scale_codes.data[block]];
  return level * numbers.data[GROUP_SCALES + group] + numbers.data[OFFSET];
}

// A block of threads for each row of the weight.
extern "C" __global__ void dequantise(Rows<T> weight, Rows<u8> codes, Rows<u8> scale_codes,
                                      Rows<float> numbers) {
  PIECES(c, weight.columns) {
    i64 first = blockIdx.x * weight.columns + c;
    Piece<float> values = levels(codes, numbers, first);
    float factor = scale(scale_codes, numbers, first);
    Piece<T> result;
    EACH result[e] = values[e] * factor;
    store(weight[blockIdx.x] + c, result);
  }
}

// output += x W', straight from the codes. A block of threads for each row of W.
extern "C" __global__ void multiply(Rows<T> x, Rows<T> output, Rows<u8> codes, Rows<u8> scale_codes,
                                    Rows<float> numbers) {
  for (i64 row = 0; row < x.rows; ++row) {
    float total = 0;
    PIECES(c, x.columns) {
      i64 first = blockIdx.x * x.columns + c;
      Piece<float> weights = levels(codes, numbers, first);
      Piece<T> values = load(x[row] + c);
      float sum = 0;
      EACH sum += weights[e] * values[e];
      total += sum * scale(scale_codes, numbers, first);
    }
    total = across_block(total, Sum());
    if (threadIdx.x == 0) output[row][blockIdx.x] = output[row][blockIdx.x] + total;
  }
}
