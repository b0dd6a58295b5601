// Weights in NF4; engine/ops/nf4.py gives the layout. N divides a block, so a thread's values share
// one scale. The tables are a kilobyte that every thread reads, so they stay in the L1 cache.

constexpr int BLOCK = 64, SCALE_LEVELS = 16, OFFSET = 272, GROUP_SCALES = 273;

struct alignas((N + 1) / 2) Pairs { u8 v[(N + 1) / 2]; };

struct Matrix {
  const u8 *codes, *scale_codes;
  const float* numbers;
  i64 group, first_row;  // blocks in a group; where it starts in the stack

  // The N values from `first` on, without their scale.
  __device__ Piece<float> levels(i64 first) const {
    Pairs pairs = *(const Pairs*)(codes + first / 2);
    Piece<float> values;
    EACH values[e] = numbers[pairs.v[e / 2] >> ((N == 1 ? first : e) % 2 ? 0 : 4) & 15];
    return values;
  }

  __device__ float scale(i64 first) const {
    unsigned block = first / BLOCK;
    float level = numbers[SCALE_LEVELS + scale_codes[block]];
    return level * numbers[GROUP_SCALES + block / (unsigned)group] + numbers[OFFSET];
  }

  __device__ Piece<T> values(i64 first) const {
    Piece<float> unscaled = levels(first);
    float factor = scale(first);
    Piece<T> result;
    EACH result[e] = unscaled[e] * factor;
    return result;
  }
};

// The parts of a joined weight, such as gate and up. The last is repeated if there are fewer.
struct Stack {
  Matrix of[3];
  __device__ Matrix holding(i64 row) const { return row >= of[2].first_row ? of[2] : row >= of[1].first_row ? of[1] : of[0]; }
};
