// The divergence between a student's and a teacher's rows of logits, with a workgroup for each row. See
// `engine.ops.linear_divergence`. If `with_grad`, the student's row is overwritten with its gradient.

# include "math.wgsl"

var<workgroup> partials: array<vec2f, THREADS>;

fn capped(x: f32, cap: f32) -> f32 {
  if cap == 0. { return x; }
  return cap * exact_tanh(x / cap);
}

// The student's logit and the teacher's. Each later vec2f has a value for each in that order.
fn both(r: i32, c: i32) -> vec2f {
  return vec2f(capped(logits(r, c), p.cap), capped(teacher_logits(r, c), p.teacher_cap));
}

fn exp_of(x: vec2f) -> vec2f { return vec2f(exact_exp(x.x), exact_exp(x.y)); }

// Combines one value from each thread, and gives every thread their maximum or their sum.
fn across_threads(own: vec2f, thread: i32, is_max: bool) -> vec2f {
  workgroupBarrier();
  partials[thread] = own;
  workgroupBarrier();
  var result = partials[0];
  for (var t = 1; t < THREADS; t++) { result = select(result + partials[t], max(result, partials[t]), is_max); }
  return result;
}

// The log-probability that each side is compared with: the other's, or that of their mixture.
fn log_mixture(x: vec2f) -> f32 {
  if p.beta == 0. || p.beta == 1. { return select(x.x, x.y, p.beta == 1.); }
  let weighted = x + vec2f(exact_log(1. - p.beta), exact_log(p.beta));
  return max(weighted.x, weighted.y) + log1p(exact_exp(-abs(weighted.x - weighted.y)));
}

fn run(r: i32, thread: i32) {
  var top = vec2f(-3e38);
  for (var c = thread; c < p.vocab; c += THREADS) { top = max(top, both(r, c)); }
  top = across_threads(top, thread, true);
  var total = vec2f(0.);
  for (var c = thread; c < p.vocab; c += THREADS) { total += exp_of(both(r, c) - top); }
  total = across_threads(total, thread, false);
  let shift = top + vec2f(exact_log(total.x), exact_log(total.y));

  var kl = vec2f(0.);
  for (var c = thread; c < p.vocab; c += THREADS) {
    let x = both(r, c) - shift;
    kl += exp_of(x) * (x - log_mixture(x));
  }
  kl = across_threads(kl, thread, false);
  let weights = vec2f(select(1. - p.beta, 1., p.beta == 1.), select(p.beta, 1., p.beta == 0.));
  if thread == 0 { set_losses(r, dot(weights, kl)); }

  for (var c = thread; c < p.columns && p.with_grad != 0; c += THREADS) {
    var grad = 0.;
    if c < p.vocab {
      let x = both(r, c) - shift;
      let probabilities = exp_of(x);
      grad = weights.x * probabilities.x * (x.x - log_mixture(x) - kl.x);
      if p.beta == 0. { grad = probabilities.x - probabilities.y; }
      if p.cap != 0. { grad *= 1. - (x.x + shift.x) * (x.x + shift.x) / (p.cap * p.cap); }
    }
    set_logits(r, c, grad);
  }
}
