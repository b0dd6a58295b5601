// A fused elementwise op. A thread reads all its inputs before it writes, as an output may alias one.

# include "math.wgsl"

// Always false, though the compiler cannot know it.
fn never() -> bool { return p.groups == 0x7fffffff; }

fn run(group: i32, thread: i32) {
  var rest = group * THREADS + thread;
# for axis in axes | reverse
  let {{ axis }} = rest % p.{{ axis }};
  rest /= p.{{ axis }};
# endfor
  if rest > 0 { return; }
# for n in range(inputs)
  let v{{ n }} = x{{ n }}({{ axes | join(", ") }});
# endfor
# for statement in statements
  {{ statement }}
# endfor
# for value in results
  set_x{{ inputs + loop.index0 }}({{ axes | join(", ") }}, v{{ value }});
# endfor
}
