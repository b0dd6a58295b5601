// See `soft_cap` and `through_cap` in the ops.

# include "math.wgsl"

fn soft_cap(x: f32) -> f32 { return {{ "p.cap * exact_tanh(x / p.cap)" if capped else "x" }}; }
fn cap_slope(y: f32) -> f32 { return {{ "1. - y * y / (p.cap * p.cap)" if capped else "1." }}; }
