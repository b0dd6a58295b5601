// The template that wraps every kernel. Lines that start with # are Jinja's.
//
// `p` has the length of each axis and, as first_<axis>, where this part of it begins. An operand
// x is read by x(i, j) and written by set_x(i, j, value), whatever its strides and its stored type.

struct Parameters {
# for name, is_float in parameters
  {{ name }}: {{ "f32" if is_float else "i32" }},
# endfor
}

@group(0) @binding(0) var<uniform> p: Parameters;
# for n in range(bindings)
@group(0) @binding({{ n + 1 }}) var<storage, read_write> words{{ n }}: array<{{ "atomic<u32>" if n in atomic else "u32" }}>;
#   if n in atomic
fn load{{ n }}(at: i32) -> u32 { return atomicLoad(&words{{ n }}[at]); }
fn store{{ n }}(at: i32, word: u32) { atomicStore(&words{{ n }}[at], word); }
#   else
fn load{{ n }}(at: i32) -> u32 { return words{{ n }}[at]; }
fn store{{ n }}(at: i32, word: u32) { words{{ n }}[at] = word; }
#   endif
# endfor

# include "formats.wgsl"

# if has_int64
fn joined(high: u32, low: u32) -> i64 { return (i64(high) << 32u) | (i64(low) & 0xffffffffli); }
# endif

# for x in operands
#   set n, type, size, format = x.binding, types[x.dtype], x.dtype.itemsize, x.dtype.name
#   set indices
{%- for axis in range(x.rank) %}i{{ axis }}: i32, {% endfor -%}
#   endset
#   set at
p.{{ x.name }}_start{% for axis in range(x.rank) %} + i{{ axis }} * p.{{ x.name }}_stride{{ axis }}{% endfor -%}
#   endset
fn {{ x.name }}({{ indices }}) -> {{ type }} {
  let at = {{ at }};
#   if n is none
  return {{ type }}();
#   elif size == 8
  return joined(load{{ n }}(2 * at + 1), load{{ n }}(2 * at));
#   else
  return from_{{ format }}(load{{ n }}(at / {{ 4 // size }}) >> shift(at, {{ size }}));
#   endif
}

#   if x.is_written
fn set_{{ x.name }}({{ indices }}value: {{ type }}) {
  let at = {{ at }};
#     if n is none
#     elif size == 8
  store{{ n }}(2 * at, u32(value));
  store{{ n }}(2 * at + 1, u32(value >> 32u));
#     elif size == 4
  store{{ n }}(at, to_{{ format }}(value));
#     else
  atomicAnd(&words{{ n }}[at / {{ 4 // size }}], ~({{ 256 ** size - 1 }}u << shift(at, {{ size }})));
  atomicOr(&words{{ n }}[at / {{ 4 // size }}], to_{{ format }}(value) << shift(at, {{ size }}));
#     endif
}

#   endif
#   if x.name == summed | default(none) and n is not none
// There are no float atomics, so a sum is swapped in, again if another thread came first.
fn add_to_{{ x.name }}({{ indices }}value: f32) {
  let at = {{ at }};
  var old = load{{ n }}(at / {{ 4 // size }});
  loop {
    let sum = to_{{ format }}(from_{{ format }}(old >> shift(at, {{ size }})) + value);
    let others = old & ~({{ 256 ** size - 1 }}u << shift(at, {{ size }}));
    let word = others | (sum << shift(at, {{ size }}));
    let swap = atomicCompareExchangeWeak(&words{{ n }}[at / {{ 4 // size }}], old, word);
    if swap.exchanged { break; }
    old = swap.old_value;
  }
}

#   endif
# endfor
const THREADS = {{ threads }};

# include kernel

// The workgroups fill two dimensions, as one may have only 65,535.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) thread: u32) {
  let group = i32(id.y * grid.x + id.x);
  if group < p.groups { run(group, i32(thread)); }
}
