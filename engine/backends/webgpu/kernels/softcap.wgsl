// Soft-capping by tanh, and its derivative in terms of the capped value.

# include "math.wgsl"

fn softcap(x: f32) -> f32 { return {{ "p.cap * exact_tanh(x / p.cap)" if capped else "x" }}; }
fn softcap_grad(y: f32) -> f32 { return {{ "1. - y * y / (p.cap * p.cap)" if capped else "1." }}; }
