__device__ float softcap(float x, float cap) { return cap ? cap * tanhf(x / cap) : x; }

// Cross-entropy, with a block for each row of logits. One pass of online softmax finds the maximum and
// the sum. If `with_grad`, a second overwrites the logits with the log-probability's gradient.
extern "C" __global__ void cross_entropy(Rows<T> logits, int* labels, float* log_probs,
                                         int* argmax, i64 with_grad, float cap) {
  T* values = logits[blockIdx.x];
  int label = labels[blockIdx.x], best = 0;
  float label_logit = softcap(values[label], cap);  // before the barriers, and so before any write
  float local_max = -3e38f, sum = 0;  // finite, so that a thread with no columns adds 0 and not NaN
  EACH_VEC(c, logits.columns) {
    Vec<T> stored = load(values + c);
    float x[N], before = local_max;
    EACH x[e] = softcap(stored[e], cap);
    EACH if (x[e] > local_max) local_max = x[e], best = c + e;
    sum *= __expf(before - local_max);
    EACH sum += __expf(x[e] - local_max);
  }
  float row_max = across_block(local_max, Max());
  float logsumexp = row_max + logf(across_block(sum * __expf(local_max - row_max), Sum()));
  // The first among equals. A float holds any vocabulary's ids exactly.
  float first = -across_block(local_max == row_max ? -(float)best : -INF, Max());
  if (threadIdx.x == 0) {
    log_probs[blockIdx.x] = label_logit - logsumexp;
    argmax[blockIdx.x] = first;
  }
  if (!with_grad) return;
  EACH_VEC(c, logits.columns) {
    Vec<T> x = load(values + c);
    EACH {
      float capped = softcap(x[e], cap), ratio = cap ? capped / cap : 0;
      x[e] = ((c + e == label) - __expf(capped - logsumexp)) * (1 - ratio * ratio);
    }
    store(values + c, x);
  }
}
