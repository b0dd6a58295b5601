// Each score is computed again. A query sums its gradient over its keys. In a dispatch of its own, a
// key sums its gradient and its value's over the queries that see it. So no threads race.

# include "spans.wgsl"

struct Link { weight: f32, dproduct: f32 }

fn link(i: i32, head: i32, j: i32) -> Link {
  var product = 0.;
  var dweight = 0.;
  for (var n = 0; n < QUADS; n++) {
    product += dot(q_quad(i, head, n), k_quad(j, head / SHARING, n));
    dweight += dot(grad_quad(i, head, n), v_quad(j, head / SHARING, n));
  }
  let score = soft_cap(product * p.scale);
  let lead = score - notes(i, head, 0);  // above 0 only by rounding
  let weight = exact_exp(select(lead, 0., lead > 0.));
  return Link(weight, weight * (dweight - notes(i, head, 1)) * cap_slope(score) * p.scale);
}

# if by == "i"
fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) % p.i;
  let head = (group * THREADS + thread) / p.i;
  if head >= HEADS { return; }
  var sums: Head;
  for (var n = 0; n < QUADS && p.first_j > 0; n++) { sums[n] = dq_quad(i, head, n); }
  let keys = keys_seen(i);
  for (var j = keys.start; j < keys.stop; j++) {
    let dproduct = link(i, head, j).dproduct;
    for (var n = 0; n < QUADS; n++) { sums[n] += dproduct * k_quad(j, head / SHARING, n); }
  }
  for (var n = 0; n < QUADS; n++) { set_dq_quad(i, head, n, sums[n]); }
}
# else
fn run(group: i32, thread: i32) {
  let j = (group * THREADS + thread) % p.j;
  let key_head = (group * THREADS + thread) / p.j;
  if key_head >= HEADS / SHARING { return; }
  var key_sums: Head;
  var value_sums: Head;
  for (var n = 0; n < QUADS && p.first_i > 0; n++) {
    key_sums[n] = dk_quad(j, key_head, n);
    value_sums[n] = dv_quad(j, key_head, n);
  }
  let queries = queries_seeing(j);
  for (var turn = queries.start * SHARING; turn < queries.stop * SHARING; turn++) {
    let i = turn / SHARING;
    let head = key_head * SHARING + turn % SHARING;
    let both = link(i, head, j);
    for (var n = 0; n < QUADS; n++) {
      key_sums[n] += both.dproduct * q_quad(i, head, n);
      value_sums[n] += both.weight * grad_quad(i, head, n);
    }
  }
  for (var n = 0; n < QUADS; n++) {
    set_dk_quad(j, key_head, n, key_sums[n]);
    set_dv_quad(j, key_head, n, value_sums[n]);
  }
}
# endif
