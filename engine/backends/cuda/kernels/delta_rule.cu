// The gated delta rule, a token at a time. A thread holds one column or one row of a state, N values,
// and no thread needs another's: the columns of S, and those of its gradient D, are independent. Once
// they have given each token's error v - S'k and the gradient of its update, so are the rows.

struct Heads { i64 count, group, key_dim, value_dim; };

// A thread's place: a chunk, a value head, and one of `size` columns or rows of its state.
struct Place {
  i64 chunk, head, index, keys, values, state;  // the last three are the head's first columns

  __device__ Place(Heads heads, i64 size)
      : chunk(THREAD / size / heads.count), head(THREAD / size % heads.count), index(THREAD % size),
        keys(head / heads.group * heads.key_dim), values(head * heads.value_dim), state(values * heads.key_dim) {}
};

__device__ void read_state(float (&into)[N], Rows<float> states, int row, i64 first, i64 step) {
  EACH into[e] = row < 0 ? 0.0f : states[row][first + e * step];
}

// A thread has a column, through a whole tree. For the backward pass it writes `exact` and `errors`.
extern "C" __global__ void delta_rule(Rows<float> states, Rows<int> chunks, Rows<float> gates, Rows<T> q,
                                      Rows<T> k, Rows<T> v, Rows<T> output, Rows<float> exact,
                                      Rows<float> errors, Heads heads) {
  Place at(heads, heads.value_dim);
  if (at.chunk >= chunks.rows) return;
  i64 c = at.values + at.index, first = at.state + at.index;
  for (i64 number = at.chunk; number < at.chunk + chunk_at(chunks, at.chunk).tree_size; ++number) {
    Chunk chunk = chunk_at(chunks, number);
    float s[N];
    read_state(s, states, chunk.source, first, heads.value_dim);
    for (int t = chunk.first; t < chunk.first + chunk.tokens; ++t) {
      T *query = q[t] + at.keys, *key = k[t] + at.keys;
      float decay = expf(gates[t][at.head]), error = v[t][c], total = 0;
      EACH s[e] *= decay, error -= s[e] * key[e];
      float update = gates[t][heads.count + at.head] * error;
      EACH s[e] += key[e] * update, total += s[e] * query[e];
      if (output.data) output[t][c] = total;
      else exact[t][c] = total, errors[t][c] = error;
    }
    if (chunk.target >= 0) EACH states[chunk.target][first + e * heads.value_dim] = s[e];
  }
}

// A thread has a column, backwards through a tree. It replaces the outputs by its share of the gradient of g,
// which is dot(D, S) at the chunk's end, plus do * o - dv * v for this token and each later one in the chunk.
extern "C" __global__ void delta_rule_dv(Rows<float> states, Rows<int> chunks, Rows<float> gates, Rows<T> q,
                                         Rows<T> k, Rows<T> v, Rows<float> dstates, Rows<T> grad,
                                         Rows<float> outputs, Rows<float> dupdates, Heads heads) {
  Place at(heads, heads.value_dim);
  if (at.chunk >= chunks.rows) return;
  i64 c = at.values + at.index, first = at.state + at.index;
  for (i64 number = at.chunk + chunk_at(chunks, at.chunk).tree_size - 1; number >= at.chunk; --number) {
    Chunk chunk = chunk_at(chunks, number);
    float d[N], dg = 0;
    read_state(d, dstates, chunk.target, first, heads.value_dim);
    if (chunk.target >= 0) EACH dg += d[e] * states[chunk.target][first + e * heads.value_dim];
    for (int t = chunk.first + chunk.tokens - 1; t >= chunk.first; --t) {
      T *query = q[t] + at.keys, *key = k[t] + at.keys;
      float decay = expf(gates[t][at.head]), doutput = grad[t][c], dupdate = 0;
      EACH d[e] += query[e] * doutput, dupdate += d[e] * key[e];
      float dv = gates[t][heads.count + at.head] * dupdate;
      EACH d[e] = decay * (d[e] - key[e] * dv);
      dg += doutput * outputs[t][c] - dv * v[t][c];
      outputs[t][c] = dg, dupdates[t][c] = dupdate;
    }
    if (chunk.source >= 0) EACH dstates[chunk.source][first + e * heads.value_dim] += d[e];
  }
}

// A thread has a row, through one chunk: forwards with S, and then backwards with D. It writes the
// gradients of q and k for each value head.
extern "C" __global__ void delta_rule_dqdk(Rows<float> states, Rows<int> chunks, Rows<float> gates, Rows<T> q,
                                           Rows<T> k, Rows<float> dstates, Rows<T> grad, Rows<float> errors,
                                           Rows<float> dupdates, Rows<float> dq, Rows<float> dk, Heads heads) {
  Place at(heads, heads.key_dim);
  if (at.chunk >= chunks.rows) return;
  Chunk chunk = chunk_at(chunks, at.chunk);
  i64 c = at.head * heads.key_dim + at.index, first = at.state + at.index * N;
  float s[N];
  read_state(s, states, chunk.source, first, 1);
  for (int t = chunk.first; t < chunk.first + chunk.tokens; ++t) {
    float decay = expf(gates[t][at.head]), beta = gates[t][heads.count + at.head];
    float key = k[t][at.keys + at.index], by_query = 0, by_key = 0;
    EACH {
      s[e] *= decay, by_key -= s[e] * dupdates[t][at.values + e];
      s[e] += key * beta * errors[t][at.values + e], by_query += s[e] * grad[t][at.values + e];
    }
    dq[t][c] = by_query, dk[t][c] = beta * by_key;
  }
  read_state(s, dstates, chunk.target, first, 1);
  for (int t = chunk.first + chunk.tokens - 1; t >= chunk.first; --t) {
    float decay = expf(gates[t][at.head]), beta = gates[t][heads.count + at.head];
    float query = q[t][at.keys + at.index], key = k[t][at.keys + at.index], by_key = 0;
    EACH {
      s[e] += query * grad[t][at.values + e], by_key += s[e] * errors[t][at.values + e];
      s[e] = decay * (s[e] - key * beta * dupdates[t][at.values + e]);
    }
    dk[t][c] += beta * by_key;
  }
}

// A thread has a value head of a token. It sums over the columns and, if it is the first of its group, over that.
extern "C" __global__ void delta_rule_sums(Rows<float> gates, Rows<float> dg, Rows<float> errors,
                                           Rows<float> dupdates, Rows<float> dq_by_head, Rows<float> dk_by_head,
                                           Rows<float> dgates, Rows<T> dq, Rows<T> dk, Rows<T> dv, Heads heads) {
  Place at(heads, 1);
  i64 t = THREAD / heads.count;
  if (t >= gates.rows) return;
  float by_decay = 0, by_beta = 0;
  for (i64 c = at.values; c < at.values + heads.value_dim; ++c) {
    by_decay += dg[t][c], by_beta += dupdates[t][c] * errors[t][c];
    dv[t][c] = gates[t][heads.count + at.head] * dupdates[t][c];
  }
  dgates[t][at.head] = by_decay, dgates[t][heads.count + at.head] = by_beta;
  for (i64 i = 0; i < heads.key_dim && at.head % heads.group == 0; ++i) {
    float by_query = 0, by_key = 0;
    for (i64 head = at.head; head < at.head + heads.group; ++head)
      by_query += dq_by_head[t][head * heads.key_dim + i], by_key += dk_by_head[t][head * heads.key_dim + i];
    dq[t][at.keys + i] = by_query, dk[t][at.keys + i] = by_key;
  }
}
