// A thread for each element. A row that lies in another part of the table is left to that part.

fn run(group: i32, thread: i32) {
  let r = (group * THREADS + thread) / p.c;
  let c = (group * THREADS + thread) % p.c;
  if r >= p.r { return; }
  let t = index(r) - p.first_t;
  if t >= 0 && t < p.t { set_rows(r, c, table(t, c)); }
}
