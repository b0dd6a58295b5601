// Attention's gradients, from recomputed scores. One dispatch sums dq over each query's keys;
// another sums dk and dv over the queries that attend to each key. So no threads race.

# include "attention_common.wgsl"

struct Pair { weight: f32, dqk: f32 }

fn pair_terms(seq: Seq, i: i32, head: i32, j: i32) -> Pair {
  var qk = 0.;
  var dweight = 0.;
  for (var n = 0; n < QUADS; n++) {
    qk += dot(q_quad(i, head, n), k_quad(j, head / KV_GROUP, n));
    dweight += dot(grad_quad(i, head, n), v_quad(j, head / KV_GROUP, n));
  }
  let score = softcap(qk * p.scale);
  let log_weight = score - stats(i, head, 0);  // above 0 only by rounding
  let weight = exact_exp(select(log_weight, 0., log_weight > 0.));
  let factor = kept(seq, i, head, j);
  return Pair(factor * weight, weight * (factor * dweight - stats(i, head, 1)) * softcap_grad(score) * p.scale);
}

# if by == "i"
fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) % p.i;
  let head = (group * THREADS + thread) / p.i;
  if head >= HEADS { return; }
  var sums: Head;
  for (var n = 0; n < QUADS && p.first_j > 0; n++) { sums[n] = dq_quad(i, head, n); }
  let seq = seq_of(p.first_i + i, 0);
  let keys = key_range(seq, i);
  for (var j = keys.start; j < keys.stop; j++) {
    let dqk = pair_terms(seq, i, head, j).dqk;
    for (var n = 0; n < QUADS; n++) { sums[n] += dqk * k_quad(j, head / KV_GROUP, n); }
  }
  for (var n = 0; n < QUADS; n++) { set_dq_quad(i, head, n, sums[n]); }
}
# else
fn run(group: i32, thread: i32) {
  let j = (group * THREADS + thread) % p.j;
  let key_head = (group * THREADS + thread) / p.j;
  if key_head >= HEADS / KV_GROUP { return; }
  var key_sums: Head;
  var value_sums: Head;
  for (var n = 0; n < QUADS && p.first_i > 0; n++) {
    key_sums[n] = dk_quad(j, key_head, n);
    value_sums[n] = dv_quad(j, key_head, n);
  }
  let seq = seq_of(p.first_j + j, 2);
  let queries = query_range(seq, j);
  for (var step = queries.start * KV_GROUP; step < queries.stop * KV_GROUP; step++) {
    let i = step / KV_GROUP;
    let head = key_head * KV_GROUP + step % KV_GROUP;
    let terms = pair_terms(seq, i, head, j);
    for (var n = 0; n < QUADS; n++) {
      key_sums[n] += terms.dqk * q_quad(i, head, n);
      value_sums[n] += terms.weight * grad_quad(i, head, n);
    }
  }
  for (var n = 0; n < QUADS; n++) {
    set_dk_quad(j, key_head, n, key_sums[n]);
    set_dv_quad(j, key_head, n, value_sums[n]);
  }
}
# endif
