// The causal convolution, with a thread for each channel. In the backward pass x, the output and
// the states are gradients.

# include "chunk.wgsl"

const LAST = {{ taps - 1 }};
const CHANNELS = {{ channels }};

fn run(group: i32, thread: i32) {
  let c = group * THREADS + thread;
  if c >= CHANNELS { return; }
  var window: array<f32, {{ taps }}>;  // the oldest token first
  for (var n = 0; n < p.c; n++) {
# if backward
    let chunk = chunk_at(p.c - 1 - n);
    for (var i = 0; i < LAST; i++) { window[i] = select(0., states(max(chunk.after, 0), i * CHANNELS + c), chunk.after >= 0); }
    for (var t = chunk.stop - 1; t >= chunk.first; t--) {
      for (var i = LAST; i > 0; i--) { window[i] = window[i - 1] + weight(i, c) * x(t, c); }
      window[0] = weight(0, c) * x(t, c);
      set_output(t, c, window[LAST]);
    }
    for (var i = 0; i < LAST && chunk.before >= 0; i++) {
      set_states(chunk.before, i * CHANNELS + c, states(chunk.before, i * CHANNELS + c) + window[i]);
    }
# else
    let chunk = chunk_at(n);
    for (var i = 0; i < LAST; i++) { window[i] = select(0., states(max(chunk.before, 0), i * CHANNELS + c), chunk.before >= 0); }
    for (var t = chunk.first; t < chunk.stop; t++) {
      window[LAST] = x(t, c);
      var total = weight(LAST, c) * window[LAST];
      for (var i = 0; i < LAST; i++) {
        total += weight(i, c) * window[i];
        window[i] = window[i + 1];
      }
      set_output(t, c, total);
    }
    for (var i = 0; i < LAST && chunk.after >= 0; i++) { set_states(chunk.after, i * CHANNELS + c, window[i]); }
# endif
  }
}
