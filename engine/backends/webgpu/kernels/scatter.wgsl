// Writes or adds rows to a table at `index`, with a thread for each element of the rows.

fn run(group: i32, thread: i32) {
  let r = (group * THREADS + thread) / p.c;
  let c = (group * THREADS + thread) % p.c;
  if r >= p.r { return; }
  let t = index(r) - p.first_t;
  if t < 0 || t >= p.t { return; }
# if summed
  // Padding rows are zeros that all name one row, which is spared their contention.
  if magnitude(rows(r, c)) != 0u { add_to_table(t, c, rows(r, c)); }
# else
  set_table(t, c, rows(r, c));
# endif
}
