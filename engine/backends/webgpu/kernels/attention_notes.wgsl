// What the backward kernels need of each query's head, in one operand, as they may have only eight.

fn run(group: i32, thread: i32) {
  let i = (group * THREADS + thread) / {{ heads }};
  let head = (group * THREADS + thread) % {{ heads }};
  if i >= p.i { return; }
  var mean = 0.;
  for (var d = head * {{ size }}; d < (head + 1) * {{ size }}; d++) { mean += output(i, d) * grad(i, d); }
  set_notes(i, head, 0, totals(i, head));
  set_notes(i, head, 1, mean);
}
