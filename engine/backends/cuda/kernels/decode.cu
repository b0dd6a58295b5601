// Attention for decoding, where a tile of queries would be nearly empty. There is a block for each
// head of each query. Its threads form subgroups of `lanes`, which hold one vector each of a head,
// and the subgroups stride over the keys.

constexpr int THREADS = 256, KEYS = 4;  // that a subgroup loads at once

struct Layout { i64 heads, group, head_dim, lanes, window, lookahead, dropped_below, site; };  // the last three are 0

extern "C" __global__ void attention_decode(Rows<T> q, Rows<T> k, Rows<T> v, Rows<int> seq_offsets, Rows<T> o,
                                            Rows<float> logsumexp, Layout layout, float scale, float cap) {
  int query = blockIdx.x / layout.heads, head = blockIdx.x % layout.heads, size = layout.head_dim;
  int lanes = layout.lanes, subgroups = THREADS / lanes, column = threadIdx.x % lanes * N;
  Seq seq = {};
  for (int i = 0; query >= seq.first_query + seq.queries || query < seq.first_query; ++i) seq = *(Seq*)seq_offsets[i];
  int end = seq.keys - (seq.first_query + seq.queries - 1 - query);
  int kv_column = head / layout.group * size + column;
  Vec<T> q_vec = column < size ? load(q[query] + head * size + column) : Vec<T>{};

  float row_max = -3e38f, sum = 0, total[N] = {};  // finite, so that a subgroup with no keys adds 0 and not NaN
  for (int first = max(0, end - (int)layout.window); first < end; first += KEYS * subgroups) {
    Vec<T> keys[KEYS] = {}, values[KEYS] = {};
    auto key = [&](int i) { return first + i * subgroups + (int)threadIdx.x / lanes; };
    EACH_OF(i, KEYS) if (key(i) < end && column < size) {
      keys[i] = load(k[seq.first_key + key(i)] + kv_column);
      values[i] = load(v[seq.first_key + key(i)] + kv_column);
    }
    EACH_OF(i, KEYS) {
      float dot = 0;
      EACH dot += q_vec[e] * keys[i][e];
      for (int distance = lanes / 2; distance; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
      float score = key(i) >= end ? -INF : cap ? cap * tanhf(dot * scale / cap) : dot * scale;
      float new_max = Max()(row_max, score), rescale = __expf(row_max - new_max), weight = __expf(score - new_max);
      row_max = new_max, sum = sum * rescale + weight;
      EACH total[e] = total[e] * rescale + weight * values[i][e];
    }
  }

  __shared__ float partials[THREADS * N];
  float new_max = across_block(row_max, Max()), rescale = __expf(row_max - new_max);
  EACH partials[threadIdx.x * N + e] = total[e] * rescale;
  float whole = across_block(column ? 0.0f : sum * rescale, Sum());  // its barriers serve `partials` too
  if (threadIdx.x == 0) logsumexp[query][head] = new_max + logf(whole);
  if (threadIdx.x >= size) return;
  float mixed = 0;
  for (int subgroup = 0; subgroup < subgroups; ++subgroup) mixed += partials[subgroup * lanes * N + threadIdx.x];
  o[query][head * size + threadIdx.x] = mixed / whole;
}
