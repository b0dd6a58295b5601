// Routing tokens to experts, in one of three stages; see `engine.ops.routing`.

const EXPERTS = {{ experts }};
const K = {{ k }};

# if stage == "top_k"
// A key that orders as the scores do, with NaN as minus infinity. WGSL may assume that floats are finite.
fn key(score: f32) -> i32 {
  let size = i32(magnitude(score));
  if size > 0x7f800000 { return -0x7f800000; }
  return select(size, -size, bitcast<i32>(score) < 0);
}

// A thread for each score, which counts those that are ahead of it.
fn run(group: i32, thread: i32) {
  let t = (group * THREADS + thread) / EXPERTS;
  let e = (group * THREADS + thread) % EXPERTS;
  if t >= p.t { return; }
  let own = key(scores(t, e));
  var ahead = 0;
  for (var i = 0; i < EXPERTS; i++) {
    let other = key(scores(t, i));
    ahead += i32(other > own || (other == own && i < e));
  }
  set_mask(t, e, f32(ahead < K));
}
# elif stage == "rank"
// A thread for each expert, which numbers its tokens. It goes on from the dispatch before.
fn run(group: i32, thread: i32) {
  let e = group * THREADS + thread;
  if e >= EXPERTS { return; }
  var count = select(0, counts(e), p.first_t > 0);
  for (var t = 0; t < p.t; t++) {
    set_ranks(t, e, count);
    count += i32(mask(t, e) != 0.);
  }
  set_counts(e, count);
}
# else
// A thread for each token, which places its assignments. The first also writes the offsets.
fn run(group: i32, thread: i32) {
  let t = group * THREADS + thread;
  if t >= p.t { return; }
  let token = p.first_t + t;
  var start = 0;
  var assignment = token * K;
  if token == 0 { set_offsets(0, 0); }
  for (var e = 0; e < EXPERTS; e++) {
    if mask(t, e) != 0. {
      let position = start + ranks(t, e);
      set_tokens(position, token);
      set_cells(position, token * EXPERTS + e);
      set_positions(assignment, position);
      assignment++;
    }
    start += counts(e);
    if token == 0 { set_offsets(e + 1, start); }
  }
}
# endif
