// The grouped matmul, with a thread for each element of the output. If the weight is split by its
// groups, each part adds to its own groups' rows.

# if format == "nf4"
fn value(g: i32, row: i32, column: i32) -> f32 {
  let at = row * {{ columns }} + column;
  let code = (codes(g, at / 2) >> select(0u, 4u, at % 2 == 0)) & 15;
  let block = (p.first_g + g) * {{ rows * columns // block }} + at / {{ block }};
  let level = tables({{ scale_levels }} + scale_codes(block));
  return tables(code) * (level * tables({{ group_scales }} + block / p.blocks_in_group) + tables({{ offset }}));
}
# elif format == "mxfp4"
fn value(g: i32, row: i32, column: i32) -> f32 {
  let code = codes(g, row, column / 2) >> u32(column % 2 * 4);
  let size = f32(code & 7);
  let level = select(select(6., size - 2., size < 7.), size / 2., size < 4.);
  let exponent = scales(g, row, column / 32);
  return select(level, -level, (code & 8) != 0) * bitcast<f32>(select(1 << 22u, exponent << 23u, exponent > 0));
}
# else
fn value(g: i32, row: i32, column: i32) -> f32 { return weight(g, row, column); }
# endif

fn run(group: i32, thread: i32) {
  let m = (group * THREADS + thread) / p.n;
  let n = (group * THREADS + thread) % p.n;
  if m >= p.m || p.first_m + m < starts(0) { return; }
  var g = 0;
  while g < p.g && stops(g) <= p.first_m + m { g++; }
  if g == p.g { return; }
  var total = c(m, n);
  for (var k = 0; k < p.k; k++) {
# if backward
    total += a(m, k) * value(g, p.first_k + k, p.first_n + n);
# else
    total += a(m, k) * value(g, p.first_n + n, p.first_k + k);
# endif
  }
  set_c(m, n, total);
}
