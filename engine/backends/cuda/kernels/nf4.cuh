// Weights in NF4; engine/ops/nf4.py gives the layout. N divides a block, so a thread's values share
// one scale. The tables are a kilobyte that every thread reads, so they stay in the L1 cache.

constexpr int BLOCK = 64, SCALE_LEVELS = 16, OFFSET = 272, GROUP_SCALES = 273;

struct alignas((N + 1) / 2) Pairs { u8 v[(N + 1) / 2]; };

struct Matrix {
  const u8 *codes, *scale_codes;
  const float* tables;
  i64 group, first_row;  // blocks in a group; where it starts in the fused weight

  // The N values from `first` on, without their scale.
  __device__ Vec<float> levels(i64 first) const {
    Pairs pairs = *(const Pairs*)(codes + first / 2);
    Vec<float> values;
    EACH values[e] = tables[pairs.v[e / 2] >> ((N == 1 ? first : e) % 2 ? 0 : 4) & 15];
    return values;
  }

  __device__ float scale(i64 first) const {
    unsigned block = first / BLOCK;
    float level = tables[SCALE_LEVELS + scale_codes[block]];
    return level * tables[GROUP_SCALES + block / (unsigned)group] + tables[OFFSET];
  }

  __device__ Vec<T> values(i64 first) const {
    Vec<float> unscaled = levels(first);
    float factor = scale(first);
    Vec<T> result;
    EACH result[e] = unscaled[e] * factor;
    return result;
  }
};

// The parts of a fused weight, such as gate and up. The last is repeated if there are fewer.
struct Nf4Weight {
  Matrix of[3];
  __device__ Matrix part_of(i64 row) const { return row >= of[2].first_row ? of[2] : row >= of[1].first_row ? of[1] : of[0]; }
};
