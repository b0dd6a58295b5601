// c = a b, where it has too few rows or columns to fill a tile. Some threads share each element.

const LANES = {{ lanes }};

var<workgroup> sums: array<f32, THREADS>;

fn run(group: i32, thread: i32) {
  let element = group * (THREADS / LANES) + thread / LANES;
  let m = element % p.m;
  let n = element / p.m % p.n;
  let s = element / (p.m * p.n);
  var sum = 0.;
  for (var k = thread % LANES; k < p.k && s < p.s; k += LANES) { sum += a(s, m, k) * b(s, k, n); }
  sums[thread] = sum;
  workgroupBarrier();
  if thread % LANES != 0 || s >= p.s { return; }
  for (var lane = 1; lane < LANES; lane++) { sum += sums[thread + lane]; }
  if p.accumulate != 0 || p.first_k > 0 { sum += c(s, m, n); }
  set_c(s, m, n, sum);
}
