// What the attention kernels share. A thread holds one head of one query (i) or key (j), in quads.
// Neighbouring threads have neighbouring rows, and so read the same rows of the other kind.

# include "capping.wgsl"

const SIZE = {{ size }};
const QUADS = (SIZE + 3) / 4;
const HEADS = {{ heads }};
const SHARING = {{ sharing }};  // heads to a head of keys and values
const LOWEST = -3e38;

alias Head = array<vec4f, QUADS>;

# for x in operands if x.name not in ("spans", "totals", "notes")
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
struct Span { first_query: i32, queries: i32, first_key: i32, keys: i32 }
struct Rows { start: i32, stop: i32 }

// The span that has this row; `field` is 0 for a query, and 2 for a key.
fn span_of(row: i32, field: i32) -> Span {
  for (var n = 0; n < p.spans; n++) {
    if u32(row - spans(n, field)) < u32(spans(n, field + 1)) {
      return Span(spans(n, 0), spans(n, 1), spans(n, 2), spans(n, 3));
    }
  }
  return Span();
}

// A query's own key is this many rows after it: the last query lines up with the last key.
fn lag(span: Span) -> i32 { return span.first_key + span.keys - span.first_query - span.queries; }

// Both of these count within this part of the work.
fn keys_seen(i: i32) -> Rows {
  let span = span_of(p.first_i + i, 0);
  let stop = min(p.first_i + i + lag(span) + 1, span.first_key + span.keys);
  let start = max(span.first_key, stop - p.window);
  return Rows(max(start - p.first_j, 0), min(stop - p.first_j, p.j));
}

fn queries_seeing(j: i32) -> Rows {
  let span = span_of(p.first_j + j, 2);
  let own = p.first_j + j - lag(span);
  let stop = min(own + p.window, span.first_query + span.queries);
  return Rows(max(max(span.first_query, own) - p.first_i, 0), min(stop - p.first_i, p.i));
}
