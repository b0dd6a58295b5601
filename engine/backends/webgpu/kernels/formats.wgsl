// Conversions of each dtype from and to the low bits of a word. They round to nearest, ties to even.

fn shift(at: i32, size: i32) -> u32 { return u32((at * size) & 3) * 8u; }

// A compiler may assume that there is no NaN and no infinity, so both are handled as bits.
fn float_from_bits(bits: i32) -> f32 { return bitcast<f32>(bits); }
fn infinity() -> f32 { return float_from_bits(0x7f800000); }
fn nan() -> f32 { return float_from_bits(0x7fc00000); }
fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude(x) > 0x7f800000u; }
fn is_finite(x: f32) -> bool { return magnitude(x) < 0x7f800000u; }

fn from_bool(bits: u32) -> i32 { return i32((bits & 0xffu) != 0u); }
fn from_uint8(bits: u32) -> i32 { return i32(bits & 0xffu); }
fn from_int32(bits: u32) -> i32 { return bitcast<i32>(bits); }
fn from_float32(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn from_bfloat16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn from_float16(bits: u32) -> f32 {
  let size = bits & 0x7fffu;
  var wide = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  if size < 0x400u { wide = bitcast<u32>(f32(size) * 0x1p-24f); }  // subnormal
  return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
}

fn to_bool(x: i32) -> u32 { return u32(x != 0); }
fn to_uint8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }
fn to_int32(x: i32) -> u32 { return bitcast<u32>(x); }
fn to_float32(x: f32) -> u32 { return bitcast<u32>(x); }

fn without_low_bits(bits: u32, count: u32) -> u32 {
  return (bits + (1u << (count - 1u)) - 1u + ((bits >> count) & 1u)) >> count;
}

fn to_bfloat16(x: f32) -> u32 {
  return select(without_low_bits(bitcast<u32>(x), 16u), 0x7fc0u, is_nan(x));
}

fn to_float16(x: f32) -> u32 {
  var size = min(without_low_bits(magnitude(x) - 0x38000000u, 13u), 0x7c00u);
  if magnitude(x) < 0x38800000u { size = u32(round(abs(x) * 0x1p24f)); }  // subnormal
  return select(size | ((bitcast<u32>(x) >> 16u) & 0x8000u), 0x7e00u, is_nan(x));
}

fn round_to_bfloat16(x: f32) -> f32 { return from_bfloat16(to_bfloat16(x)); }
fn round_to_float16(x: f32) -> f32 { return from_float16(to_float16(x)); }
