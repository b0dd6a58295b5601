// c = a b, for batches of matrices. A workgroup computes a tile of 64 x 64, and each of its threads
// 8 x 8 of that in registers, from strips of both factors that are 16 deep.

const SIDE = 64;
const DEPTH = 16;
const QUADS = 16;  // across a strip
const PITCH = 17;  // one more, so that a strip's columns fall into different banks

var<workgroup> strip_a: array<vec4f, DEPTH * PITCH>;
var<workgroup> strip_b: array<vec4f, DEPTH * PITCH>;

fn a_or_zero(s: i32, m: i32, k: i32) -> f32 {
  return select(0., a(s, min(m, p.m - 1), min(k, p.k - 1)), k < p.k);
}

fn b_or_zero(s: i32, n: i32, k: i32) -> f32 {
  return select(0., b(s, min(k, p.k - 1), min(n, p.n - 1)), k < p.k);
}

fn run(group: i32, thread: i32) {
  let across = (p.n + SIDE - 1) / SIDE;
  let down = (p.m + SIDE - 1) / SIDE;
  let s = group / (across * down);
  let top = group / across % down * SIDE;
  let left = group % across * SIDE;
  let y = thread / 8;
  let x = thread % 8;
  var sums: array<vec4f, 16>;  // for quads y and y + 8 of the rows, and x and x + 8 of the columns

  for (var k = 0; k < p.k; k += DEPTH) {
    for (var piece = thread; piece < DEPTH * QUADS; piece += THREADS) {
# for factor, edge in (("a", "top"), ("b", "left"))
      {  // neighbouring threads read along whichever axis is contiguous
        let depth = piece {{ "% DEPTH" if along_k[loop.index0] else "/ QUADS" }};
        let quad = piece {{ "/ DEPTH" if along_k[loop.index0] else "% QUADS" }};
        strip_{{ factor }}[depth * PITCH + quad] = vec4f(
#   for i in range(4)
          {{ factor }}_or_zero(s, {{ edge }} + 4 * quad + {{ i }}, k + depth),
#   endfor
        );
      }
# endfor
    }
    workgroupBarrier();
    for (var at = 0; at < DEPTH * PITCH; at += PITCH) {
      let rows = array(strip_a[at + y], strip_a[at + y + 8]);
      let columns = array(strip_b[at + x], strip_b[at + x + 8]);
# for i in range(16)
      sums[{{ i }}] += rows[{{ i // 8 }}][{{ i // 2 % 4 }}] * columns[{{ i % 2 }}];
# endfor
    }
    workgroupBarrier();
  }

  var results = sums;  // an array that is indexed by a variable does not stay in registers
  for (var i = 0; i < 64; i++) {
    let m = top + i / 32 * 32 + 4 * y + i / 8 % 4;
    let n = left + i / 4 % 2 * 32 + 4 * x + i % 4;
    if m < p.m && n < p.n {
      var sum = results[i / 4][i % 4];
      if p.accumulate != 0 || p.first_k > 0 { sum += c(s, m, n); }
      set_c(s, m, n, sum);
    }
  }
}
