// Which queries (i) see which keys (j), as half-open ranges within this part of either.
// In the attention kernels, a thread holds one head of one row in registers, so its loops over that
// head are unrolled. Neighbouring threads have neighbouring rows, and read the same others.

# include "capping.wgsl"

const SIZE = {{ size }};
const HEADS = {{ heads }};
const SHARING = {{ sharing }};  // heads to a head of keys and values

// Of the span that has this row; `field` is 0 for a query, and 2 for a key.
fn span_of(row: i32, field: i32) -> vec4i {
  for (var n = 0; n < p.spans; n++) {
    if u32(row - spans(n, field)) < u32(spans(n, field + 1)) {
      return vec4i(spans(n, 0), spans(n, 1), spans(n, 2), spans(n, 3));
    }
  }
  return vec4i();
}

// A query's own key is this many rows after it: the last query lines up with the last key.
fn lag(span: vec4i) -> i32 { return span.z + span.w - span.x - span.y; }

fn keys_seen(i: i32) -> vec2i {
  let span = span_of(p.first_i + i, 0);
  let stop = p.first_i + i + lag(span) + 1;
  let keys = vec2i(max(span.z, stop - p.window), min(stop, span.z + span.w));
  return clamp(keys - p.first_j, vec2i(), vec2i(p.j));
}

fn queries_seeing(j: i32) -> vec2i {
  let span = span_of(p.first_j + j, 2);
  let own = p.first_j + j - lag(span);
  let queries = vec2i(max(span.x, own), min(own + p.window, span.x + span.y));
  return clamp(queries - p.first_i, vec2i(), vec2i(p.i));
}
