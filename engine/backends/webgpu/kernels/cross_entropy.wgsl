// Cross-entropy, with a workgroup for each row of logits: the label's log-probability and the argmax.
// If `with_grad`, the row is overwritten with that log-probability's gradient.

# include "softcap.wgsl"

var<workgroup> maxima: array<f32, THREADS>;
var<workgroup> sums: array<f32, THREADS>;
var<workgroup> argmaxes: array<i32, THREADS>;

fn run(r: i32, thread: i32) {
  let label = labels(r);
  let label_logit = softcap(logits(r, label));  // before the barrier, and so before any write
  var row_max = -3e38;  // finite, so that a thread with no columns adds 0 and not NaN
  var best = 0;
  var sum = 0.;
  for (var c = thread; c < p.vocab; c += THREADS) {
    let x = softcap(logits(r, c));
    if x > row_max {
      sum *= exact_exp(row_max - x);
      row_max = x;
      best = c;
    }
    sum += exact_exp(x - row_max);
  }
  maxima[thread] = row_max;
  sums[thread] = sum;
  argmaxes[thread] = best;
  workgroupBarrier();
  storageBarrier();

  for (var t = 0; t < THREADS; t++) {
    if maxima[t] > row_max || (maxima[t] == row_max && argmaxes[t] < best) {
      row_max = maxima[t];
      best = argmaxes[t];
    }
  }
  var total = 0.;
  for (var t = 0; t < THREADS; t++) { total += sums[t] * exact_exp(maxima[t] - row_max); }
  let logsumexp = row_max + exact_log(total);
  if thread == 0 {
    set_log_probs(r, label_logit - logsumexp);
    set_argmax(r, best);
  }
  for (var c = thread; c < p.vocab && p.with_grad != 0; c += THREADS) {
    let x = softcap(logits(r, c));
    set_logits(r, c, (f32(c == label) - exact_exp(x - logsumexp)) * softcap_grad(x));
  }
}
