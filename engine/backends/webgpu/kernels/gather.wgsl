// Gathers rows, with a thread for each element. If the table is split, each part copies its own rows.

fn run(group: i32, thread: i32) {
  let r = (group * THREADS + thread) / p.c;
  let c = (group * THREADS + thread) % p.c;
  if r >= p.r { return; }
  let t = index(r) - p.first_t;
  if t >= 0 && t < p.t { set_rows(r, c, table(t, c)); }
}
