// Dequantizes an NF4 weight, or multiplies straight from its codes; see `engine.ops.nf4`.

fn weight(at: i32) -> f32 {
  let code = (codes(at / 2) >> select(0u, 4u, at % 2 == 0)) & 15;
  let block = at / {{ block }};
  let level = tables({{ scale_levels }} + scale_codes(block));
  let scale = level * tables({{ group_scales }} + block / p.blocks_in_group) + tables({{ offset }});
  return tables(code) * scale;
}

# if lanes is defined
fn b(s: i32, k: i32, n: i32) -> f32 { return weight((p.first_n + n) * p.columns + p.first_k + k); }

#   include "dots.wgsl"
# else
fn run(group: i32, thread: i32) {
  let e = group * THREADS + thread;
  if e < p.e { set_values(e, weight(p.first_e + e)); }
}
# endif
