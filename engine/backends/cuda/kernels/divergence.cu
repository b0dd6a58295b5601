// The divergence between a student's and a teacher's rows of logits, with a block for each row. See
// `engine.ops.linear_divergence`. If `with_grad`, the student's row is overwritten with its gradient.

#define EACH_COLUMN(c, size) for (i64 c = threadIdx.x; c < (size); c += blockDim.x)

__device__ float softcap(float x, float cap) { return cap ? cap * tanhf(x / cap) : x; }

__device__ float logsumexp(const T* values, i64 size, float cap) {
  float top = -INF, sum = 0;
  EACH_COLUMN(c, size) top = Max()(top, softcap(values[c], cap));
  top = across_block(top, Max());
  EACH_COLUMN(c, size) sum += expf(softcap(values[c], cap) - top);
  return top + logf(across_block(sum, Sum()));
}

// The log-probability that each side is compared with: the other's, or that of their mixture.
__device__ float log_mixture(float s, float t, float beta) {
  if (beta == 0 || beta == 1) return beta ? t : s;
  float a = s + logf(1 - beta), b = t + logf(beta);
  return fmaxf(a, b) + log1pf(expf(-fabsf(a - b)));
}

extern "C" __global__ void divergence(Rows<T> logits, Rows<T> teacher_logits, float* losses,
                                      i64 with_grad, float beta, float cap, float teacher_cap) {
  T *ours = logits[blockIdx.x], *theirs = teacher_logits[blockIdx.x];
  i64 size = logits.columns < teacher_logits.columns ? logits.columns : teacher_logits.columns;
  float shift = logsumexp(ours, size, cap), their_shift = logsumexp(theirs, size, teacher_cap);
  float student_kl = 0, teacher_kl = 0;
  EACH_COLUMN(c, size) {
    float s = softcap(ours[c], cap) - shift, t = softcap(theirs[c], teacher_cap) - their_shift;
    float m = log_mixture(s, t, beta);
    student_kl += expf(s) * (s - m);
    teacher_kl += expf(t) * (t - m);
  }
  student_kl = across_block(student_kl, Sum());
  teacher_kl = across_block(teacher_kl, Sum());
  float student_weight = beta == 1 ? 1 : 1 - beta, teacher_weight = beta == 0 ? 1 : beta;
  if (threadIdx.x == 0) losses[blockIdx.x] = student_weight * student_kl + teacher_weight * teacher_kl;
  if (!with_grad) return;
  EACH_COLUMN(c, logits.columns) {
    float grad = 0;
    if (c < size) {
      float capped = softcap(ours[c], cap), ratio = cap ? capped / cap : 0;
      float s = capped - shift, t = softcap(theirs[c], teacher_cap) - their_shift;
      grad = beta == 0 ? expf(s) - expf(t)
                       : student_weight * expf(s) * (s - log_mixture(s, t, beta) - student_kl);
      grad *= 1 - ratio * ratio;
    }
    ours[c] = grad;
  }
}
