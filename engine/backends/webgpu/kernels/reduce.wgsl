// y(o, i) is the sum or the maximum of x(o, k, i) over k. Some threads may share each element.

alias T = {{ type_of.x }};
const LANES = {{ lanes }};
const RUN = 128;  // terms that are summed apart first, as one long sum would drift

var<workgroup> parts: array<T, THREADS>;

fn combined(a: T, b: T) -> T {
# if function == "sum"
  return a + b;
# else
  return select(a, b, b > a{{ " || is_nan(b)" if type_of.x == "f32" }});
# endif
}

fn run(group: i32, thread: i32) {
  let element = group * (THREADS / LANES) + thread / LANES;
  let o = element / p.i;
  let i = element % p.i;
  var result = T();
  if o < p.o {
# if function == "max"
    result = x(o, 0, i);
# endif
    for (var first = thread % LANES; first < p.k; first += RUN * LANES) {
      var part = x(o, first, i);
      for (var k = first + LANES; k < min(p.k, first + RUN * LANES); k += LANES) {
        part = combined(part, x(o, k, i));
      }
      result = combined(result, part);
    }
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
