// Attention where cuDNN cannot serve, 32 x 32 scores at a time, in float and without atomics.
// A block owns 32 rows: of queries or, for their gradients, of keys. Each of its 8 warps has 4 of
// them, and a lane has one column of a tile. N is the number of 32-column chunks in a head.

#define TILE 32
#define OWN 4
#define EACH_ROW EACH_OF(r, OWN)
#define ACROSS_TILE _Pragma("unroll 4") for (int i = 0; i < TILE; ++i)  // whole, it compiles slowly
#define LANE ((int)threadIdx.x % TILE)
#define ROW ((int)threadIdx.x / TILE * OWN + r)

struct Layout { i64 heads, group, head_size, tiles, window; };

// One head's columns, in up to TILE rows.
struct Tile {
  T* data;
  i64 stride;
  int rows, columns;
};

// What a block works on. Its rows are counted within the span.
struct Work {
  Span span;
  Layout layout;
  int head, first;
  float scale, cap;

  __device__ Work(Rows<int> spans, Layout layout, int heads, float scale, float cap)
      : span(*(Span*)spans[blockIdx.x / layout.tiles / heads]), layout(layout),
        head(blockIdx.x / layout.tiles % heads), first(blockIdx.x % layout.tiles * TILE),
        scale(scale), cap(cap) {}

  __device__ Tile queries(Rows<T> x, int h, int start) const {
    return {x[span.first_query + start] + h * layout.head_size, x.stride, span.queries - start, (int)layout.head_size};
  }
  __device__ Tile keys(Rows<T> x, int h, int start) const {
    return {x[span.first_key + start] + h * layout.head_size, x.stride, span.keys - start, (int)layout.head_size};
  }
  __device__ int own_key(int query) const { return query + span.keys - span.queries; }
  __device__ int first_key_seen() const { return max(0, own_key(first) - (int)layout.window + 1); }
  __device__ int end_of_keys_seen() const { return min(span.keys, own_key(first + TILE)); }
  __device__ bool sees(int query, int key) const {
    return query < span.queries && key <= own_key(query) && key > own_key(query) - layout.window;
  }
  __device__ float score(float dot) const { return cap ? cap * tanhf(dot * scale / cap) : dot * scale; }
  __device__ float slope(float score) const { return cap ? scale * (1 - score * score / (cap * cap)) : scale; }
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

// This thread's entries of a times b transposed. Like `add_product`, it ends on a barrier, so that
// no thread stages anew while a slower one still reads.
__device__ void dots(float (&out)[OWN], Tile a, Tile b) {
  __shared__ Staged left, right;
  EACH_ROW out[r] = 0;
  for (int chunk = 0; chunk < N; ++chunk) {
    stage(left, a, chunk), stage(right, b, chunk);
    __syncthreads();
    ACROSS_TILE EACH_ROW out[r] += left[ROW][i] * right[LANE][i];
    __syncthreads();
  }
}

__device__ void add_product(float (&total)[OWN][N], const float (&weights)[OWN], Tile b) {
  __shared__ Staged left, right;
  EACH_ROW left[ROW][LANE] = weights[r];
  EACH {
    stage(right, b, e);
    __syncthreads();
    ACROSS_TILE EACH_ROW total[r][e] += left[ROW][i] * right[i][LANE];
    __syncthreads();
  }
}

__device__ void put(Tile into, const float (&values)[OWN][N]) {
  EACH_ROW EACH {
    int column = e * TILE + LANE;
    if (ROW < into.rows && column < into.columns) into.data[ROW * into.stride + column] = values[r][e];
  }
}

// The sums are rescaled whenever a row's maximum moves.
extern "C" __global__ void attend(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> spans, Rows<T> o,
                                  Rows<float> logsumexp, Layout layout, float scale, float cap) {
  Work work(spans, layout, layout.heads, scale, cap);
  if (work.first >= work.span.queries) return;
  int kv_head = work.head / layout.group;
  float total[OWN][N] = {}, sum[OWN] = {}, top[OWN], weights[OWN];
  EACH_ROW top[r] = -3e38f;  // finite, so that a tile in which a row sees nothing adds 0 and not NaN
  for (int key = work.first_key_seen(); key < work.end_of_keys_seen(); key += TILE) {
    dots(weights, work.queries(q, work.head, work.first), work.keys(k, kv_head, key));
    EACH_ROW {
      float score = work.sees(work.first + ROW, key + LANE) ? work.score(weights[r]) : -INF;
      float highest = Max()(top[r], across_warp(score, Max())), kept = __expf(top[r] - highest);
      top[r] = highest, weights[r] = __expf(score - highest), sum[r] = sum[r] * kept + weights[r];
      EACH total[r][e] *= kept;
    }
    add_product(total, weights, work.keys(v, kv_head, key));
  }
  EACH_ROW {
    float whole = across_warp(sum[r], Sum());
    EACH total[r][e] /= whole;
    if (LANE == 0 && work.first + ROW < work.span.queries)
      logsumexp[work.span.first_query + work.first + ROW][work.head] = top[r] + logf(whole);
  }
  put(work.queries(o, work.head, work.first), total);
}

// It also leaves each query's `means`, its output times that one's gradient, for the next kernel.
extern "C" __global__ void query_gradients(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> spans, Rows<T> o,
                                           Rows<float> logsumexp, Rows<T> grad, Rows<float> means,
                                           Rows<T> dq, Layout layout, float scale, float cap) {
  Work work(spans, layout, layout.heads, scale, cap);
  if (work.first >= work.span.queries) return;
  int kv_head = work.head / layout.group;
  Tile outputs = work.queries(o, work.head, work.first), grads = work.queries(grad, work.head, work.first);
  float total[OWN][N] = {}, mean[OWN] = {}, level[OWN] = {}, scores[OWN], slopes[OWN];
  EACH_ROW {
    bool exists = ROW < outputs.rows;
    for (int c = LANE; exists && c < outputs.columns; c += TILE)
      mean[r] += (float)outputs.data[ROW * outputs.stride + c] * (float)grads.data[ROW * grads.stride + c];
    mean[r] = across_warp(mean[r], Sum());
    int query = work.span.first_query + work.first + ROW;
    if (exists) level[r] = logsumexp[query][work.head];
    if (exists && LANE == 0) means[query][work.head] = mean[r];
  }
  for (int key = work.first_key_seen(); key < work.end_of_keys_seen(); key += TILE) {
    dots(scores, work.queries(q, work.head, work.first), work.keys(k, kv_head, key));
    dots(slopes, grads, work.keys(v, kv_head, key));
    EACH_ROW {
      float score = work.score(scores[r]);
      float weight = work.sees(work.first + ROW, key + LANE) ? __expf(score - level[r]) : 0.0f;
      slopes[r] = weight * (slopes[r] - mean[r]) * work.slope(score);
    }
    add_product(total, slopes, work.keys(k, kv_head, key));
  }
  put(work.queries(dq, work.head, work.first), total);
}

// Here the rows are keys and the lanes are queries, of each head in the group in turn.
extern "C" __global__ void key_gradients(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> spans,
                                         Rows<float> logsumexp, Rows<T> grad, Rows<float> means,
                                         Rows<T> dk, Rows<T> dv, Layout layout, float scale, float cap) {
  Work work(spans, layout, layout.heads / layout.group, scale, cap);
  if (work.first >= work.span.keys) return;
  int earliest = work.first - work.own_key(0);  // the query that the first key belongs to
  int end = min(work.span.queries, earliest + TILE + (int)layout.window - 1);
  float of_keys[OWN][N] = {}, of_values[OWN][N] = {}, weights[OWN], slopes[OWN];
  for (int head = work.head * layout.group; head < (work.head + 1) * layout.group; ++head)
    for (int start = max(0, earliest); start < end; start += TILE) {
      dots(weights, work.keys(k, work.head, work.first), work.queries(q, head, start));
      dots(slopes, work.keys(v, work.head, work.first), work.queries(grad, head, start));
      int query = work.span.first_query + min(start + LANE, work.span.queries - 1);
      float level = logsumexp[query][head], mean = means[query][head];
      EACH_ROW {
        float score = work.score(weights[r]);
        weights[r] = work.sees(start + LANE, work.first + ROW) ? __expf(score - level) : 0.0f;
        slopes[r] = weights[r] * (slopes[r] - mean) * work.slope(score);
      }
      add_product(of_values, weights, work.queries(grad, head, start));
      add_product(of_keys, slopes, work.queries(q, head, start));
    }
  put(work.keys(dk, work.head, work.first), of_keys);
  put(work.keys(dv, work.head, work.first), of_values);
}
