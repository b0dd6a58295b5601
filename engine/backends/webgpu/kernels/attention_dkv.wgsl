// A key sums its gradient and its value's over the queries that see it, so that no threads race.

# include "spans.wgsl"

fn run(group: i32, thread: i32) {
  let j = (group * THREADS + thread) % p.j;
  let shared_head = (group * THREADS + thread) / p.j;
  if shared_head >= HEADS / SHARING { return; }
  let shared_left = shared_head * SIZE;
  var key_sums: array<f32, SIZE>;
  var value_sums: array<f32, SIZE>;

  let queries = queries_seeing(j);
  for (var turn = queries.x * SHARING; turn < queries.y * SHARING; turn++) {
    let i = turn / SHARING;
    let head = shared_head * SHARING + turn % SHARING;
    var score = 0.;
    var dweight = 0.;
# for d in range(size)
    let query{{ d }} = q(i, head * SIZE + {{ d }});
    let pull{{ d }} = grad(i, head * SIZE + {{ d }});
    score += query{{ d }} * k(j, shared_left + {{ d }});
    dweight += pull{{ d }} * v(j, shared_left + {{ d }});
# endfor
    score = soft_cap(score * p.scale);
    let weight = exact_exp(min(score - notes(i, head, 0), 0.));
    let dscore = weight * (dweight - notes(i, head, 1)) * cap_slope(score) * p.scale;
# for d in range(size)
    key_sums[{{ d }}] += dscore * query{{ d }};
    value_sums[{{ d }}] += weight * pull{{ d }};
# endfor
  }

# for d in range(size)
  set_dk(j, shared_left + {{ d }}, key_sums[{{ d }}] + select(0., dk(j, shared_left + {{ d }}), p.first_i > 0));
  set_dv(j, shared_left + {{ d }}, value_sums[{{ d }}] + select(0., dv(j, shared_left + {{ d }}), p.first_i > 0));
# endfor
}
