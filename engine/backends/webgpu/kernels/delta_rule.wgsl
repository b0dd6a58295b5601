// The gated delta rule, a token at a time, in the stages that cuda/kernels/delta_rule.cu explains.
// A thread holds one column or one row of a head's state S, or of its gradient D.

# include "math.wgsl"

const HEADS = {{ heads }};
const KEY_GROUP = {{ key_group }};  // value heads per key head
const K = {{ key_dim }};
const V = {{ value_dim }};

# if stage != "sums"
#   include "chunk.wgsl"
#   for name in ["states"] + ["dstates"] * (stage in ("dv", "dqdk"))
fn {{ name }}_or_zero(row: i32, at: i32) -> f32 { return select(0., {{ name }}(max(row, 0), at), row >= 0); }
#   endfor
# endif

# if stage in ("forward", "recompute", "dv")
fn run(group: i32, thread: i32) {
  let c = group * THREADS + thread;
  let head = c / V;
  if head >= HEADS { return; }
  let keys = head / KEY_GROUP * K;
  let first = head * K * V + c % V;
  var s: array<f32, K>;
  for (var n = 0; n < p.c; n++) {
#   if stage == "dv"
    let chunk = chunk_at(p.c - 1 - n);
    var dg = 0.;
    for (var i = 0; i < K; i++) {
      s[i] = dstates_or_zero(chunk.after, first + i * V);
      dg += s[i] * states_or_zero(chunk.after, first + i * V);
    }
    for (var t = chunk.stop - 1; t >= chunk.first; t--) {
      let decay = exact_exp(gates(t, head));
      var dupdate = 0.;
      for (var i = 0; i < K; i++) {
        s[i] += q(t, keys + i) * grad(t, c);
        dupdate += s[i] * k(t, keys + i);
      }
      let dvalue = gates(t, HEADS + head) * dupdate;
      for (var i = 0; i < K; i++) { s[i] = decay * (s[i] - k(t, keys + i) * dvalue); }
      dg += grad(t, c) * output(t, c) - dvalue * dupdates(t, c);  // which holds v until now
      set_output(t, c, dg);
      set_dupdates(t, c, dupdate);
    }
    for (var i = 0; i < K && chunk.before >= 0; i++) {
      set_dstates(chunk.before, first + i * V, dstates(chunk.before, first + i * V) + s[i]);
    }
#   else
    let chunk = chunk_at(n);
    for (var i = 0; i < K; i++) { s[i] = states_or_zero(chunk.before, first + i * V); }
    for (var t = chunk.first; t < chunk.stop; t++) {
      let decay = exact_exp(gates(t, head));
      var error = v(t, c);
      for (var i = 0; i < K; i++) {
        s[i] *= decay;
        error -= s[i] * k(t, keys + i);
      }
      let update = gates(t, HEADS + head) * error;
      var total = 0.;
      for (var i = 0; i < K; i++) {
        s[i] += k(t, keys + i) * update;
        total += s[i] * q(t, keys + i);
      }
      set_output(t, c, total);
#     if stage == "recompute"
      set_errors(t, c, error);
      set_dupdates(t, c, v(t, c));  // which saves the next stage a binding
#     endif
    }
    for (var i = 0; i < K && chunk.after >= 0; i++) { set_states(chunk.after, first + i * V, s[i]); }
#   endif
  }
}

# elif stage == "dqdk"
fn run(group: i32, thread: i32) {
  let n = (group * THREADS + thread) / (HEADS * K);
  let c = (group * THREADS + thread) % (HEADS * K);
  if n >= p.c { return; }
  let chunk = chunk_at(n);
  let head = c / K;
  let at = head / KEY_GROUP * K + c % K;
  var s: array<f32, V>;
  for (var j = 0; j < V; j++) { s[j] = states_or_zero(chunk.before, c * V + j); }
  for (var t = chunk.first; t < chunk.stop; t++) {
    let decay = exact_exp(gates(t, head));
    let beta = gates(t, HEADS + head);
    var by_query = 0.;
    var by_key = 0.;
    for (var j = 0; j < V; j++) {
      s[j] *= decay;
      by_key -= s[j] * dupdates(t, head * V + j);
      s[j] += k(t, at) * beta * errors(t, head * V + j);
      by_query += s[j] * grad(t, head * V + j);
    }
    set_dq_by_head(t, c, by_query);
    set_dk_by_head(t, c, beta * by_key);
  }
  for (var j = 0; j < V; j++) { s[j] = dstates_or_zero(chunk.after, c * V + j); }
  for (var t = chunk.stop - 1; t >= chunk.first; t--) {
    let decay = exact_exp(gates(t, head));
    let beta = gates(t, HEADS + head);
    var by_key = 0.;
    for (var j = 0; j < V; j++) {
      s[j] += q(t, at) * grad(t, head * V + j);
      by_key += s[j] * errors(t, head * V + j);
      s[j] = decay * (s[j] - k(t, at) * beta * dupdates(t, head * V + j));
    }
    set_dk_by_head(t, c, dk_by_head(t, c) + beta * by_key);
  }
}

# else
fn run(group: i32, thread: i32) {
  let t = (group * THREADS + thread) / HEADS;
  let head = (group * THREADS + thread) % HEADS;
  if t >= p.t { return; }
  var by_decay = 0.;
  var by_beta = 0.;
  for (var c = head * V; c < (head + 1) * V; c++) {
    by_decay += output(t, c);
    by_beta += dupdates(t, c) * errors(t, c);
    set_dv(t, c, gates(t, HEADS + head) * dupdates(t, c));
  }
  set_dgates(t, head, by_decay);
  set_dgates(t, HEADS + head, by_beta);
  for (var i = 0; i < K && head % KEY_GROUP == 0; i++) {
    var by_query = 0.;
    var by_key = 0.;
    for (var member = head; member < head + KEY_GROUP; member++) {
      by_query += dq_by_head(t, member * K + i);
      by_key += dk_by_head(t, member * K + i);
    }
    set_dq(t, head / KEY_GROUP * K + i, by_query);
    set_dk(t, head / KEY_GROUP * K + i, by_key);
  }
}
# endif
