// Attention for few queries, as in decoding, where a tile of them would be nearly empty. A block for
// each head of each query. It forms teams of `lanes` threads, which hold a piece each of a head, and
// the teams take turns at the keys.

constexpr int THREADS = 256, KEYS = 4;  // that a team loads at once

struct Layout { i64 heads, group, head_size, lanes, window; };

extern "C" __global__ void attend_few(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> spans, Rows<T> o,
                                      Rows<float> logsumexp, Layout layout, float scale, float cap) {
  int query = blockIdx.x / layout.heads, head = blockIdx.x % layout.heads, size = layout.head_size;
  int lanes = layout.lanes, teams = THREADS / lanes, column = threadIdx.x % lanes * N;
  Span span = {};
  for (int i = 0; query >= span.first_query + span.queries || query < span.first_query; ++i) span = *(Span*)spans[i];
  int end = span.keys - (span.first_query + span.queries - 1 - query);
  int shared_column = head / layout.group * size + column;
  Piece<T> own = column < size ? load(q[query] + head * size + column) : Piece<T>{};

  float top = -3e38f, sum = 0, total[N] = {};  // finite, so that a team with no keys adds 0 and not NaN
  for (int first = max(0, end - (int)layout.window); first < end; first += KEYS * teams) {
    Piece<T> keys[KEYS] = {}, values[KEYS] = {};
    auto key = [&](int i) { return first + i * teams + (int)threadIdx.x / lanes; };
    EACH_OF(i, KEYS) if (key(i) < end && column < size) {
      keys[i] = load(k[span.first_key + key(i)] + shared_column);
      values[i] = load(v[span.first_key + key(i)] + shared_column);
    }
    EACH_OF(i, KEYS) {
      float dot = 0;
      EACH dot += own[e] * keys[i][e];
      for (int distance = lanes / 2; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
      float score = key(i) >= end ? -INF : cap ? cap * tanhf(dot * scale / cap) : dot * scale;
      float highest = Max()(top, score), kept = __expf(top - highest), weight = __expf(score - highest);
      top = highest, sum = sum * kept + weight;
      EACH total[e] = total[e] * kept + weight * values[i][e];
    }
  }

  __shared__ float of_team[THREADS * N];
  float highest = across_block(top, Max()), kept = __expf(top - highest);
  EACH of_team[threadIdx.x * N + e] = total[e] * kept;
  float whole = across_block(column ? 0.0f : sum * kept, Sum());  // its barriers serve `of_team` too
  if (threadIdx.x == 0) logsumexp[query][head] = highest + logf(whole);
  if (threadIdx.x >= size) return;
  float mixed = 0;
  for (int team = 0; team < teams; ++team) mixed += of_team[team * lanes * N + threadIdx.x];
  o[query][head * size + threadIdx.x] = mixed / whole;
}
