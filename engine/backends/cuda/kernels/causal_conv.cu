// The causal convolution, with a thread for each channel of each tree of chunks. N is the number of taps.
// A thread touches only its own channel of its own tree's states, so nothing races.

#define EACH_EARLIER EACH_OF(e, N - 1)

extern "C" __global__ void causal_conv(Rows<float> states, Rows<int> chunks, Rows<float> weight, Rows<T> x,
                                       Rows<T> output) {
  i64 root = THREAD / x.columns, c = THREAD % x.columns;
  if (root >= chunks.rows) return;
  for (i64 number = root; number < root + chunk_at(chunks, root).tree_size; ++number) {
    Chunk chunk = chunk_at(chunks, number);
    float inputs[N];  // the oldest first
    EACH_EARLIER inputs[e] = chunk.source < 0 ? 0.0f : states[chunk.source][e * x.columns + c];
    for (int t = chunk.first; t < chunk.first + chunk.tokens; ++t) {
      float total = 0;
      inputs[N - 1] = x[t][c];
      EACH total += weight[e][c] * inputs[e];
      output[t][c] = total;
      EACH_EARLIER inputs[e] = inputs[e + 1];
    }
    if (chunk.target >= 0) EACH_EARLIER states[chunk.target][e * x.columns + c] = inputs[e];
  }
}

extern "C" __global__ void causal_conv_backward(Rows<float> dstates, Rows<int> chunks, Rows<float> weight,
                                                Rows<T> grad, Rows<T> dx) {
  i64 root = THREAD / dx.columns, c = THREAD % dx.columns;
  if (root >= chunks.rows) return;
  for (i64 number = root + chunk_at(chunks, root).tree_size - 1; number >= root; --number) {
    Chunk chunk = chunk_at(chunks, number);
    float dinputs[N];  // so far, of the token in hand and of those before it
    EACH_EARLIER dinputs[e] = chunk.target < 0 ? 0.0f : dstates[chunk.target][e * dx.columns + c];
    for (int t = chunk.first + chunk.tokens - 1; t >= chunk.first; --t) {
      EACH_EARLIER dinputs[N - 1 - e] = dinputs[N - 2 - e];
      dinputs[0] = 0;
      EACH dinputs[e] += weight[e][c] * (float)grad[t][c];
      dx[t][c] = dinputs[N - 1];
    }
    if (chunk.source >= 0) EACH_EARLIER dstates[chunk.source][e * dx.columns + c] += dinputs[e];
  }
}
