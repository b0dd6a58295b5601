// Flash-style attention for cases that cuDNN cannot run: 32 x 32 scores at a time, in float, no atomics.
// A block owns 32 rows: of queries or, for their gradients, of keys. Each of its 8 warps has 4 of
// them, and a lane has one column of a tile. N is the number of 32-column chunks in a head.

#define TILE 32
#define WARP_ROWS 4
#define EACH_ROW EACH_OF(r, WARP_ROWS)
#define ACROSS_TILE _Pragma("unroll 4") for (int i = 0; i < TILE; ++i)  // a full unroll compiles slowly
#define LANE ((int)threadIdx.x % TILE)
#define ROW ((int)threadIdx.x / TILE * WARP_ROWS + r)

struct Layout { i64 heads, group, head_dim, tiles, window, lookahead, dropped_below, site; };

// One head's columns, in up to TILE rows.
struct Tile {
  T* data;
  i64 stride;
  int rows, columns;
};

// The sequence, head and rows that a block computes. Rows are counted within the sequence.
struct Work {
  Seq seq;
  Layout layout;
  int head, first, random_key;
  float scale, cap;

  __device__ Work(Rows<int> seq_offsets, Layout layout, int heads, float scale, float cap)
      : seq(*(Seq*)seq_offsets[blockIdx.x / layout.tiles / heads]), layout(layout),
        head(blockIdx.x / layout.tiles % heads), first(blockIdx.x % layout.tiles * TILE),
        random_key(layout.dropped_below ? seq_offsets[blockIdx.x / layout.tiles / heads][4] : 0),
        scale(scale), cap(cap) {}

  __device__ Tile queries(Rows<T> x, int h, int start) const {
    return {x[seq.first_query + start] + h * layout.head_dim, x.stride, seq.queries - start, (int)layout.head_dim};
  }
  __device__ Tile keys(Rows<T> x, int h, int start) const {
    return {x[seq.first_key + start] + h * layout.head_dim, x.stride, seq.keys - start, (int)layout.head_dim};
  }
  __device__ int diagonal(int query) const { return query + seq.keys - seq.queries; }
  __device__ int keys_begin() const { return max(0, diagonal(first) - (int)layout.window + 1); }
  __device__ int keys_end() const { return min(seq.keys, diagonal(first + TILE) + (int)layout.lookahead); }
  __device__ bool attends(int query, int key) const {
    int ahead = key - diagonal(query);
    return query < seq.queries && key < seq.keys && ahead <= layout.lookahead && ahead > -layout.window;
  }
  // The factor by which dropout multiplies an attention weight.
  __device__ float kept(int h, int query, int key) const {
    if (!layout.dropped_below) return 1;
    bool is_dropped = noise(noise(random_key, layout.site, h), diagonal(query), key) < layout.dropped_below;
    return is_dropped ? 0.0f : 1 / (1 - layout.dropped_below * 0x1p-24f);
  }
  __device__ float score(float dot) const { return cap ? cap * tanhf(dot * scale / cap) : dot * scale; }
  __device__ float score_grad(float score) const { return cap ? scale * (1 - score * score / (cap * cap)) : scale; }
};

// The spare column puts the lanes on different banks when each reads a row of its own.
typedef float Staged[TILE][TILE + 1];

__device__ void stage(Staged into, Tile tile, int chunk) {
  int column = chunk * TILE + LANE;
  EACH_ROW {
    bool exists = ROW < tile.rows && column < tile.columns;
    into[ROW][LANE] = exists ? (float)tile.data[ROW * tile.stride + column] : 0.0f;
  }
}

// Computes this thread's entries of a b'. Like `add_matmul`, it ends on a barrier, so that
// no thread stages anew while a slower one still reads.
__device__ void matmul_nt(float (&out)[WARP_ROWS], Tile a, Tile b) {
  __shared__ Staged left, right;
  EACH_ROW out[r] = 0;
  for (int chunk = 0; chunk < N; ++chunk) {
    stage(left, a, chunk), stage(right, b, chunk);
    __syncthreads();
    ACROSS_TILE EACH_ROW out[r] += left[ROW][i] * right[LANE][i];
    __syncthreads();
  }
}

__device__ void add_matmul(float (&total)[WARP_ROWS][N], const float (&weights)[WARP_ROWS], Tile b) {
  __shared__ Staged left, right;
  EACH_ROW left[ROW][LANE] = weights[r];
  EACH {
    stage(right, b, e);
    __syncthreads();
    ACROSS_TILE EACH_ROW total[r][e] += left[ROW][i] * right[i][LANE];
    __syncthreads();
  }
}

__device__ void store_tile(Tile into, const float (&values)[WARP_ROWS][N]) {
  EACH_ROW EACH {
    int column = e * TILE + LANE;
    if (ROW < into.rows && column < into.columns) into.data[ROW * into.stride + column] = values[r][e];
  }
}

// Online softmax: the sums are rescaled whenever a row's maximum moves.
extern "C" __global__ void attention_forward(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> seq_offsets, Rows<T> o,
                                             Rows<float> logsumexp, Layout layout, float scale, float cap) {
  Work work(seq_offsets, layout, layout.heads, scale, cap);
  if (work.first >= work.seq.queries) return;
  int kv_head = work.head / layout.group;
  float total[WARP_ROWS][N] = {}, sum[WARP_ROWS] = {}, row_max[WARP_ROWS], weights[WARP_ROWS];
  EACH_ROW row_max[r] = -3e38f;  // finite, so that a tile in which a row sees nothing adds 0 and not NaN
  for (int key = work.keys_begin(); key < work.keys_end(); key += TILE) {
    matmul_nt(weights, work.queries(q, work.head, work.first), work.keys(k, kv_head, key));
    EACH_ROW {
      float score = work.attends(work.first + ROW, key + LANE) ? work.score(weights[r]) : -INF;
      float new_max = Max()(row_max[r], across_warp(score, Max())), rescale = __expf(row_max[r] - new_max);
      row_max[r] = new_max, weights[r] = __expf(score - new_max), sum[r] = sum[r] * rescale + weights[r];
      weights[r] *= work.kept(work.head, work.first + ROW, key + LANE);
      EACH total[r][e] *= rescale;
    }
    add_matmul(total, weights, work.keys(v, kv_head, key));
  }
  EACH_ROW {
    float row_sum = across_warp(sum[r], Sum());
    EACH total[r][e] /= row_sum;
    if (LANE == 0 && work.first + ROW < work.seq.queries)
      logsumexp[work.seq.first_query + work.first + ROW][work.head] = row_max[r] + logf(row_sum);
  }
  store_tile(work.queries(o, work.head, work.first), total);
}

// Computes dq. It also stores each query's dot(o, do) in `deltas`, for the next kernel.
extern "C" __global__ void attention_dq(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> seq_offsets, Rows<T> o,
                                        Rows<float> logsumexp, Rows<T> grad, Rows<float> deltas,
                                        Rows<T> dq, Layout layout, float scale, float cap) {
  Work work(seq_offsets, layout, layout.heads, scale, cap);
  if (work.first >= work.seq.queries) return;
  int kv_head = work.head / layout.group;
  Tile outputs = work.queries(o, work.head, work.first), grads = work.queries(grad, work.head, work.first);
  float total[WARP_ROWS][N] = {}, delta[WARP_ROWS] = {}, lse[WARP_ROWS] = {}, scores[WARP_ROWS], dscores[WARP_ROWS];
  EACH_ROW {
    bool exists = ROW < outputs.rows;
    for (int c = LANE; exists && c < outputs.columns; c += TILE)
      delta[r] += (float)outputs.data[ROW * outputs.stride + c] * (float)grads.data[ROW * grads.stride + c];
    delta[r] = across_warp(delta[r], Sum());
    int query = work.seq.first_query + work.first + ROW;
    if (exists) lse[r] = logsumexp[query][work.head];
    if (exists && LANE == 0) deltas[query][work.head] = delta[r];
  }
  for (int key = work.keys_begin(); key < work.keys_end(); key += TILE) {
    matmul_nt(scores, work.queries(q, work.head, work.first), work.keys(k, kv_head, key));
    matmul_nt(dscores, grads, work.keys(v, kv_head, key));
    EACH_ROW {
      float score = work.score(scores[r]);
      float weight = work.attends(work.first + ROW, key + LANE) ? __expf(score - lse[r]) : 0.0f;
      float kept = work.kept(work.head, work.first + ROW, key + LANE);
      dscores[r] = weight * (kept * dscores[r] - delta[r]) * work.score_grad(score);
    }
    add_matmul(total, dscores, work.keys(k, kv_head, key));
  }
  store_tile(work.queries(dq, work.head, work.first), total);
}

// Computes dk and dv. Rows are keys, and lanes are queries of each head in the group in turn.
extern "C" __global__ void attention_dkdv(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> seq_offsets,
                                          Rows<float> logsumexp, Rows<T> grad, Rows<float> deltas,
                                          Rows<T> dk, Rows<T> dv, Layout layout, float scale, float cap) {
  Work work(seq_offsets, layout, layout.heads / layout.group, scale, cap);
  if (work.first >= work.seq.keys) return;
  int earliest = work.first - work.diagonal(0);  // the query that the first key belongs to
  int end = min(work.seq.queries, earliest + TILE + (int)layout.window - 1);
  float key_sums[WARP_ROWS][N] = {}, value_sums[WARP_ROWS][N] = {}, weights[WARP_ROWS], dscores[WARP_ROWS];
  for (int head = work.head * layout.group; head < (work.head + 1) * layout.group; ++head)
    for (int start = max(0, earliest - (int)layout.lookahead); start < end; start += TILE) {
      matmul_nt(weights, work.keys(k, work.head, work.first), work.queries(q, head, start));
      matmul_nt(dscores, work.keys(v, work.head, work.first), work.queries(grad, head, start));
      int query = work.seq.first_query + min(start + LANE, work.seq.queries - 1);
      float lse = logsumexp[query][head], delta = deltas[query][head];
      EACH_ROW {
        float score = work.score(weights[r]);
        weights[r] = work.attends(start + LANE, work.first + ROW) ? __expf(score - lse) : 0.0f;
        float kept = work.kept(head, start + LANE, work.first + ROW);
        dscores[r] = weights[r] * (kept * dscores[r] - delta) * work.score_grad(score);
        weights[r] *= kept;
      }
      add_matmul(value_sums, weights, work.queries(grad, head, start));
      add_matmul(key_sums, dscores, work.queries(q, head, start));
    }
  store_tile(work.keys(dk, work.head, work.first), key_sums);
  store_tile(work.keys(dv, work.head, work.first), value_sums);
}
