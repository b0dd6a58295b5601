// Routing tokens to experts; see engine/ops/routing.py. Every value has one writer, so nothing races.

__device__ inline float nan_last(float x) { return x == x ? x : -INF; }

// A thread for each score, which counts those that are ahead of it.
extern "C" __global__ void top_k_mask(Rows<float> scores, Rows<float> mask, i64 k) {
  i64 token = THREAD / scores.columns, expert = THREAD % scores.columns, ahead = 0;
  if (token >= scores.rows) return;
  float own = nan_last(scores[token][expert]);
  for (i64 i = 0; i < scores.columns; ++i) {
    float other = nan_last(scores[token][i]);
    ahead += other > own || (other == own && i < expert);
  }
  mask[token][expert] = ahead < k;
}

// A thread for each expert, which numbers its tokens.
extern "C" __global__ void rank_tokens(Rows<float> mask, Rows<int> ranks, Rows<int> counts) {
  if (THREAD >= mask.columns) return;
  int count = 0;
  for (i64 token = 0; token < mask.rows; ++token) {
    ranks[token][THREAD] = count;
    count += mask[token][THREAD] != 0.0f;
  }
  counts.data[THREAD] = count;
}

// A thread for each token, which places its assignments. The first also writes the offsets.
extern "C" __global__ void place_tokens(Rows<float> mask, Rows<int> ranks, Rows<int> counts, Rows<int> tokens,
                                        Rows<int> cells, Rows<int> positions, Rows<int> offsets, i64 k) {
  if (THREAD >= mask.rows) return;
  int start = 0, *own = positions.data + THREAD * k;
  if (THREAD == 0) offsets.data[0] = 0;
  for (i64 expert = 0; expert < mask.columns; ++expert) {
    if (mask[THREAD][expert] != 0.0f) {
      int position = *own++ = start + ranks[THREAD][expert];
      tokens.data[position] = THREAD;
      cells.data[position] = THREAD * mask.columns + expert;
    }
    start += counts.data[expert];
    if (THREAD == 0) offsets.data[expert + 1] = start;
  }
}
