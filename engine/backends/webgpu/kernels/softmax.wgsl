// A workgroup for each row of logits: its label's log-probability, and the first of its likeliest
// tokens. With `slope`, that log-probability's gradient is left in the row's place.

# include "capping.wgsl"

var<workgroup> tops: array<f32, THREADS>;
var<workgroup> sums: array<f32, THREADS>;
var<workgroup> bests: array<i32, THREADS>;

fn run(r: i32, thread: i32) {
  let label = labels(r);
  let picked = soft_cap(logits(r, label));  // before the barrier, and so before any write
  var top = -3e38;  // finite, so that a thread with no columns adds 0 and not NaN
  var best = 0;
  var sum = 0.;
  for (var c = thread; c < p.vocabulary; c += THREADS) {
    let x = soft_cap(logits(r, c));
    if x > top {
      sum *= exact_exp(top - x);
      top = x;
      best = c;
    }
    sum += exact_exp(x - top);
  }
  tops[thread] = top;
  sums[thread] = sum;
  bests[thread] = best;
  workgroupBarrier();
  storageBarrier();

  for (var t = 0; t < THREADS; t++) {
    if tops[t] > top || (tops[t] == top && bests[t] < best) {
      top = tops[t];
      best = bests[t];
    }
  }
  var total = 0.;
  for (var t = 0; t < THREADS; t++) { total += sums[t] * exact_exp(tops[t] - top); }
  let logsumexp = top + exact_log(total);
  if thread == 0 {
    set_log_probs(r, picked - logsumexp);
    set_likeliest(r, best);
  }
  for (var c = thread; c < p.vocabulary && p.slope != 0; c += THREADS) {
    let x = soft_cap(logits(r, c));
    set_logits(r, c, (f32(c == label) - exact_exp(x - logsumexp)) * cap_slope(x));
  }
}
