// Math functions that are accurate over their whole range, most to a few ulps. WGSL's own need not: its sine
// may be off by 2^-11 even within a turn, and its logarithm of 0 is not defined.

fn power_of_two(n: i32) -> f32 { return float_from_bits((n + 127) << 23u); }

// e^r - 1, for |r| up to ln(2) / 2.
fn near_expm1(r: f32) -> f32 {
  return r + r * r * (1. / 2 + r * (1. / 6 + r * (1. / 24 + r * (1. / 120 + r * (1. / 720 + r / 5040)))));
}

fn exact_exp(x: f32) -> f32 {
  let within = clamp(x, -104., 89.);
  let n = round(within * 1.44269504);
  let r = fma(n, 2.12194440e-4, fma(n, -0.693359375, within));  // ln(2) in two parts
  let half = i32(n) / 2;
  return select((1. + near_expm1(r)) * power_of_two(half) * power_of_two(i32(n) - half), x, is_nan(x));
}

fn expm1(x: f32) -> f32 { return select(exact_exp(x) - 1., near_expm1(x), abs(x) < 0.34); }

// ln((1 + s) / (1 - s)), for |s| up to 0.18.
fn twice_atanh(s: f32) -> f32 {
  let z = s * s;
  return 2. * s * (1. + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z / 9))));
}

fn exact_log(x: f32) -> f32 {
  if magnitude(x) == 0u { return -infinity(); }
  if bitcast<i32>(x) < 0 || is_nan(x) { return nan(); }
  if !is_finite(x) { return x; }
  let is_subnormal = magnitude(x) < 0x00800000u;  // its bits then count units of 2^-149
  let bits = bitcast<i32>(select(x, f32(magnitude(x)), is_subnormal));
  let exponent = (bits - 0x3f3504f3) >> 23u;  // which leaves sqrt(1/2) to sqrt(2)
  let rest = float_from_bits(bits - (exponent << 23u));
  return fma(f32(exponent - select(0, 149, is_subnormal)), 0.693147181, twice_atanh((rest - 1.) / (rest + 1.)));
}

fn log1p(x: f32) -> f32 { return select(exact_log(1. + x), twice_atanh(x / (2. + x)), abs(x) < 0.3); }

fn exact_tanh(x: f32) -> f32 {
  let fall = expm1(-2. * abs(x));
  return select(-fall, fall, x < 0.) / (2. + fall);
}

// A small whole exponent uses repeated multiplication, which is exact where it can be.
fn power(x: f32, y: f32) -> f32 {
  if y == 0. || x == 1. || (x == -1. && !is_finite(y) && !is_nan(y)) { return 1.; }
  var size = exact_exp(y * exact_log(abs(x)));
  if y == floor(y) && abs(y) <= 64. && is_finite(size) && size > 1e-30 && size < 1e37 {
    size = 1.;
    var factor = abs(x);
    for (var left = u32(abs(y)); left > 0u; left >>= 1u) {
      size *= select(1., factor, (left & 1u) == 1u);
      factor *= factor;
    }
    size = select(size, 1. / size, y < 0.);
  }
  if bitcast<i32>(x) >= 0 { return size; }
  if y != floor(y) { return select(size, nan(), is_finite(x) && magnitude(x) != 0u); }
  return select(size, -size, y != 2. * floor(y / 2.));
}

// The fraction of |x| / (2 pi), in 32 bits, for |x| from 1/2. In whole numbers, as a compiler may
// join the parts of a constant that floats would need.
fn turns(x: f32) -> u32 {
  var inverse = array(0x00000000u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u);
  let whole = (magnitude(x) & 0x7fffffu) | 0x800000u;
  let skipped = max(magnitude(x) >> 23u, 126u) - 118u;  // the bits that give only whole turns
  let word = skipped / 32u;
  let bit = skipped % 32u;
  let high = (inverse[word] << bit) | ((inverse[word + 1u] >> 1u) >> (31u - bit));
  let low = (inverse[word + 1u] << bit) | ((inverse[word + 2u] >> 1u) >> (31u - bit));
  let carried = (whole >> 16u) * (low >> 16u) + (((whole & 0xffffu) * (low >> 16u)) >> 16u)
      + (((whole >> 16u) * (low & 0xffffu)) >> 16u);
  return whole * high + carried;
}

// sin(x + quarters * pi / 2).
fn shifted_sin(x: f32, quarters: u32) -> f32 {
  let is_small = abs(x) < 0.75;
  let turn = select(turns(x), 0u - turns(x), x < 0.);
  let nearest = select((turn + 0x20000000u) >> 30u, 0u, is_small);
  let r = select(f32(bitcast<i32>(turn - (nearest << 30u))) * 1.46291808e-9, x, is_small);
  let z = r * r;
  let sine = r + r * z * (-1. / 6 + z * (1. / 120 + z * (-1. / 5040 + z / 362880)));
  let cosine = 1. + z * (-1. / 2 + z * (1. / 24 + z * (-1. / 720 + z / 40320)));
  let quadrant = nearest + quarters;
  let size = select(sine, cosine, (quadrant & 1u) == 1u);
  return select(nan(), select(size, -size, (quadrant & 2u) == 2u), is_finite(x));
}

fn exact_sin(x: f32) -> f32 { return shifted_sin(x, 0u); }
fn exact_cos(x: f32) -> f32 { return shifted_sin(x, 1u); }

// t e^(f - x^2) with t = 2 / (2 + |x|), where a least-squares fit gives f within 6e-8.
fn erfc(x: f32) -> f32 {
  let t = 2. / (2. + abs(x));
  let u = 2. * t - 1.;
  let high = -0.00985402675 + u * (0.00872632095 + u * (0.00170289741
      + u * (-0.00204764953 + u * (-0.000126121365 + u * 0.000290607725))));
  let f = -0.671794062 + u * (0.672642695 + u * (0.0473415754 + u * (-0.0468821872 + u * high)));
  let tail = t * exact_exp(f - x * x);
  return select(tail, 2. - tail, x < 0.);
}

fn hash_mix(before: u32, word: u32) -> u32 {
  var bits = before ^ (word * 0x9e3779b9u);
  bits = (bits ^ (bits >> 16u)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16u);
}

fn noise(a: u32, b: u32, c: u32) -> i32 { return i32(hash_mix(hash_mix(hash_mix(0u, a), b), c) >> 8u); }
