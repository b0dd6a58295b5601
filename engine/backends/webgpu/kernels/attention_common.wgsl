// Helpers for attention. A thread holds one head of one query (i) or key (j), in quads (vec4f).
// Neighbouring threads have neighbouring rows, and so read the same rows of the other kind.

# include "softcap.wgsl"

const SIZE = {{ size }};
const QUADS = (SIZE + 3) / 4;
const HEADS = {{ heads }};
const KV_GROUP = {{ kv_group }};  // query heads per KV head
const LOWEST = -3e38;

alias Head = array<vec4f, QUADS>;

# for x in operands if x.name not in ("seq_offsets", "lse", "stats")
fn {{ x.name }}_quad(row: i32, head: i32, n: i32) -> vec4f {
  var quad = vec4f();
#   for e in range(4)
  if SIZE % 4 == 0 || 4 * n + {{ e }} < SIZE { quad[{{ e }}] = {{ x.name }}(row, head * SIZE + 4 * n + {{ e }}); }
#   endfor
  return quad;
}

#   if x.is_written
fn set_{{ x.name }}_quad(row: i32, head: i32, n: i32, quad: vec4f) {
  for (var e = 0; e < min(4, SIZE - 4 * n); e++) { set_{{ x.name }}(row, head * SIZE + 4 * n + e, quad[e]); }
}

#   endif
# endfor
struct Seq { first_query: i32, queries: i32, first_key: i32, keys: i32, random_key: i32 }
struct Rows { start: i32, stop: i32 }

// The sequence that has this row; `field` is 0 for a query, and 2 for a key.
fn seq_of(row: i32, field: i32) -> Seq {
  for (var n = 0; n < p.num_seqs; n++) {
    if u32(row - seq_offsets(n, field)) < u32(seq_offsets(n, field + 1)) {
      let random_key = {{ "seq_offsets(n, 4)" if drops_out else 0 }};
      return Seq(seq_offsets(n, 0), seq_offsets(n, 1), seq_offsets(n, 2), seq_offsets(n, 3), random_key);
    }
  }
  return Seq();
}

// A query's own key is this many rows after it: the last query lines up with the last key.
fn diagonal_offset(seq: Seq) -> i32 { return seq.first_key + seq.keys - seq.first_query - seq.queries; }

// The keys that a query attends to and, below, the reverse. Both count within this part of the launch.
fn key_range(seq: Seq, i: i32) -> Rows {
  let own = p.first_i + i + diagonal_offset(seq);
  let stop = min(own + 1 + p.lookahead, seq.first_key + seq.keys);
  let start = max(seq.first_key, own + 1 - p.window);
  return Rows(max(start - p.first_j, 0), min(stop - p.first_j, p.j));
}

fn query_range(seq: Seq, j: i32) -> Rows {
  let own = p.first_j + j - diagonal_offset(seq);
  let stop = min(own + p.window, seq.first_query + seq.queries);
  return Rows(max(max(seq.first_query, own - p.lookahead) - p.first_i, 0), min(stop - p.first_i, p.i));
}

// The factor by which dropout multiplies an attention weight.
fn kept(seq: Seq, i: i32, head: i32, j: i32) -> f32 {
# if drops_out
  let seed = noise(u32(seq.random_key), u32(p.site), u32(head));
  let query = p.first_i + i + diagonal_offset(seq) - seq.first_key;
  let is_dropped = noise(u32(seed), u32(query), u32(p.first_j + j - seq.first_key)) < p.dropped_below;
  return select(1. / (1. - f32(p.dropped_below) * 0x1p-24), 0., is_dropped);
# else
  return 1.;
# endif
}
