// Online softmax: a query goes through its keys once, and rescales its sums when the maximum moves.
// If the launch is split along the keys, it continues from the output and the log-sum-exp so far.

# include "attention_common.wgsl"

fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) % p.i;
  let head = (group * THREADS + thread) / p.i;
  if head >= HEADS { return; }
  let continues = p.first_j > 0 && lse(i, head) != LOWEST;
  var row_max = select(LOWEST, lse(i, head), continues);
  var total = f32(continues);
  var query: Head;
  var sums: Head;
  for (var n = 0; n < QUADS; n++) {
    query[n] = q_quad(i, head, n);
    if continues { sums[n] = output_quad(i, head, n); }
  }

  let seq = seq_of(p.first_i + i, 0);
  let keys = key_range(seq, i);
  for (var j = keys.start; j < keys.stop; j++) {
    var qk = 0.;
    for (var n = 0; n < QUADS; n++) { qk += dot(query[n], k_quad(j, head / KV_GROUP, n)); }
    let score = softcap(qk * p.scale);
    let new_max = max(row_max, score);
    let rescale = exact_exp(row_max - new_max);
    let weight = exact_exp(score - new_max);
    row_max = new_max;
    total = total * rescale + weight;
    let dropped = weight * kept(seq, i, head, j);
    for (var n = 0; n < QUADS; n++) { sums[n] = sums[n] * rescale + dropped * v_quad(j, head / KV_GROUP, n); }
  }

  let is_empty = magnitude(total) == 0u;
  let inverse = select(1. / total, 0., is_empty);
  set_lse(i, head, select(row_max + exact_log(total), LOWEST, is_empty));
  for (var n = 0; n < QUADS; n++) { set_output_quad(i, head, n, sums[n] * inverse); }
}
