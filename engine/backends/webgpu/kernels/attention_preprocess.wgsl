// Packs each query head's log-sum-exp and dot(output, grad) into one operand: a kernel may have only eight.

fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) / {{ heads }};
  let head = (group * THREADS + thread) % {{ heads }};
  if i >= p.i { return; }
  var delta = 0.;
  for (var d = head * {{ size }}; d < (head + 1) * {{ size }}; d++) { delta += output(i, d) * grad(i, d); }
  set_stats(i, head, 0, lse(i, head));
  set_stats(i, head, 1, delta);
}
