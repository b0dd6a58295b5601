// A query goes through its keys once, and rescales its sums whenever the highest score moves.
// Where the keys come in parts, it goes on from the output and the log-sum-exp so far.

# include "spans.wgsl"

fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) % p.i;
  let head = (group * THREADS + thread) / p.i;
  if head >= HEADS { return; }
  let goes_on = p.first_j > 0 && totals(i, head) != LOWEST;
  var highest = select(LOWEST, totals(i, head), goes_on);
  var total = f32(goes_on);
  var query: Head;
  var sums: Head;
  for (var n = 0; n < QUADS; n++) {
    query[n] = q_quad(i, head, n);
    if goes_on { sums[n] = output_quad(i, head, n); }
  }

  let keys = keys_seen(i);
  for (var j = keys.start; j < keys.stop; j++) {
    var product = 0.;
    for (var n = 0; n < QUADS; n++) { product += dot(query[n], k_quad(j, head / SHARING, n)); }
    let score = soft_cap(product * p.scale);
    let top = max(highest, score);
    let kept = exact_exp(highest - top);
    let weight = exact_exp(score - top);
    highest = top;
    total = total * kept + weight;
    for (var n = 0; n < QUADS; n++) { sums[n] = sums[n] * kept + weight * v_quad(j, head / SHARING, n); }
  }

  let has_none = magnitude(total) == 0u;
  let share = select(1. / total, 0., has_none);
  set_totals(i, head, select(highest + exact_log(total), LOWEST, has_none));
  for (var n = 0; n < QUADS; n++) { set_output_quad(i, head, n, sums[n] * share); }
}
