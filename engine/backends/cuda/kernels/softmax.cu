__device__ float soft_cap(float x, float cap) { return cap ? cap * tanhf(x / cap) : x; }

// A block for each row of logits. One read finds the maximum and the sum together, by rescaling
// the sum whenever the maximum moves. With `slope`, a second leaves the gradient in place.
extern "C" __global__ void softmax_rows(Rows<T> logits, int* labels, float* log_probs,
                                        int* likeliest, i64 slope, float cap) {
  T* values = logits[blockIdx.x];
  int label = labels[blockIdx.x], best = 0;
  float picked = soft_cap(values[label], cap);  // before the barriers, and so before any write
  float top = -3e38f, sum = 0;  // finite, so that a thread with no columns adds 0 and not NaN
  PIECES(c, logits.columns) {
    Piece<T> stored = load(values + c);
    float x[N], before = top;
    EACH x[e] = soft_cap(stored[e], cap);
    EACH if (x[e] > top) top = x[e], best = c + e;
    sum *= __expf(before - top);
    EACH sum += __expf(x[e] - top);
  }
  float highest = across_block(top, Max());
  float logsumexp = highest + logf(across_block(sum * __expf(top - highest), Sum()));
  // The first among equals. A float holds any vocabulary's ids exactly.
  float first = -across_block(top == highest ? -(float)best : -INF, Max());
  if (threadIdx.x == 0) {
    log_probs[blockIdx.x] = picked - logsumexp;
    likeliest[blockIdx.x] = first;
  }
  if (!slope) return;
  PIECES(c, logits.columns) {
    Piece<T> x = load(values + c);
    EACH {
      float capped = soft_cap(x[e], cap), share = cap ? capped / cap : 0;
      x[e] = ((c + e == label) - __expf(capped - logsumexp)) * (1 - share * share);
    }
    store(values + c, x);
  }
}
