// Each group's a' b, with a thread for each element. If the rows are split, each later part adds to it.

fn run(group: i32, thread: i32) {
  let at = group * THREADS + thread;
  let g = at / (p.m * p.n);
  let m = at / p.n % p.m;
  let n = at % p.n;
  if g >= p.g { return; }
  var total = 0.;
  if p.first_k > 0 { total = c(g, m, n); }
  for (var k = max(starts(g) - p.first_k, 0); k < min(stops(g) - p.first_k, p.k); k++) { total += a(k, m) * b(k, n); }
  set_c(g, m, n, total);
}
