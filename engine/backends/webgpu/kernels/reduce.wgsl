// y(o, i) is the sum or the maximum of x(o, k, i) over k. Some threads may share each element.

alias T = {{ type_of.x }};
const LANES = {{ lanes }};

var<workgroup> parts: array<T, THREADS>;

fn combined(a: T, b: T) -> T {
# if function == "sum"
  return a + b;
# else
  return select(a, b, b > a{{ " || is_nan(b)" if type_of.x == "f32" }});
# endif
}

fn run(group: i32, thread: i32) {
  let element = (group * THREADS + thread) / LANES;
  let o = element / p.i;
  let i = element % p.i;
  var result = T();
  if o < p.o {
# if function == "max"
    result = x(o, 0, i);
# endif
    for (var k = thread % LANES; k < p.k; k += LANES) { result = combined(result, x(o, k, i)); }
  }
# if lanes > 1
  parts[thread] = result;
  workgroupBarrier();
# endif
  if thread % LANES != 0 || o >= p.o { return; }
  for (var lane = 1; lane < LANES; lane++) { result = combined(result, parts[thread + lane]); }
  if p.first_k > 0 { result = combined(result, y(o, i)); }
  set_y(o, i, result);
}
