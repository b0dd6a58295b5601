// A query goes through its keys once, and rescales its sums whenever the highest score moves.
// Where the keys come in parts, it goes on from the output and the log-sum-exp so far.

# include "spans.wgsl"

const LOWEST = -3e38;

fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) % p.i;
  let head = (group * THREADS + thread) / p.i;
  if head >= HEADS { return; }
  let left = head * SIZE;
  let shared_left = head / SHARING * SIZE;
  var query: array<f32, SIZE>;
  var sums: array<f32, SIZE>;
  var highest = LOWEST;
  var total = 0.;
  if p.first_j > 0 && totals(i, head) != LOWEST {
    highest = totals(i, head);
    total = 1.;
# for d in range(size)
    sums[{{ d }}] = output(i, left + {{ d }});
# endfor
  }
# for d in range(size)
  query[{{ d }}] = q(i, left + {{ d }});
# endfor

  let keys = keys_seen(i);
  for (var j = keys.x; j < keys.y; j++) {
    var score = 0.;
# for d in range(size)
    score += query[{{ d }}] * k(j, shared_left + {{ d }});
# endfor
    score = soft_cap(score * p.scale);
    let top = max(highest, score);
    let kept = exact_exp(highest - top);
    let weight = exact_exp(score - top);
    highest = top;
    total = total * kept + weight;
# for d in range(size)
    sums[{{ d }}] = sums[{{ d }}] * kept + weight * v(j, shared_left + {{ d }});
# endfor
  }

  let has_none = magnitude(total) == 0u;
  let share = select(1. / total, 0., has_none);
  set_totals(i, head, select(highest + exact_log(total), LOWEST, has_none));
# for d in range(size)
  set_output(i, left + {{ d }}, sums[{{ d }}] * share);
# endfor
}
