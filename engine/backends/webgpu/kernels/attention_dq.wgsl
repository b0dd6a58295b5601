// A query computes its scores again, and sums its gradient over its keys.

# include "spans.wgsl"

fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) % p.i;
  let head = (group * THREADS + thread) / p.i;
  if head >= HEADS { return; }
  let left = head * SIZE;
  let shared_left = head / SHARING * SIZE;
  var query: array<f32, SIZE>;
  var pull: array<f32, SIZE>;
  var sums: array<f32, SIZE>;
# for d in range(size)
  query[{{ d }}] = q(i, left + {{ d }});
  pull[{{ d }}] = grad(i, left + {{ d }});
# endfor

  let keys = keys_seen(i);
  for (var j = keys.x; j < keys.y; j++) {
    var score = 0.;
    var dweight = 0.;
# for d in range(size)
    let key{{ d }} = k(j, shared_left + {{ d }});
    score += query[{{ d }}] * key{{ d }};
    dweight += pull[{{ d }}] * v(j, shared_left + {{ d }});
# endfor
    score = soft_cap(score * p.scale);
    let weight = exact_exp(min(score - notes(i, head, 0), 0.));
    let dscore = weight * (dweight - notes(i, head, 1)) * cap_slope(score) * p.scale;
# for d in range(size)
    sums[{{ d }}] += dscore * key{{ d }};
# endfor
  }

# for d in range(size)
  set_dq(i, left + {{ d }}, sums[{{ d }}] + select(0., dq(i, left + {{ d }}), p.first_j > 0));
# endfor
}
