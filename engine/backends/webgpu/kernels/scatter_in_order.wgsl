// The deterministic scatter-add: a thread for each column, which adds the rows in order.

fn run(group: i32, thread: i32) {
  let c = group * THREADS + thread;
  for (var r = 0; r < p.r && c < p.c; r++) {
    let t = index(r) - p.first_t;
    if t >= 0 && t < p.t { set_table(t, c, table(t, c) + rows(r, c)); }
  }
}
