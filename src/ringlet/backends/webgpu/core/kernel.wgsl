// The frame of every kernel: its arguments, its own template, and the entry point.
#if F16 is defined and F16
enable f16;
#endif
#for name, text in numbers.items()
const {{ name }} = {{ text }};
#endfor
const LOWEST = -1e38f;  // WGSL promises no infinities.

#for b in bindings
@group(0) @binding({{ loop.index0 }})
var<storage, {{ "read" if b.read_only else "read_write" }}> {{ b.name }}: array<{{ b.element }}>;
#set at = "%du + row * %du + column" % (b.start, b.stride)
#if b.lanes == 1
fn load_{{ b.name }}(row: u32, column: u32) -> f32 { return {{ b.name }}[{{ at }}]; }
fn store_{{ b.name }}(row: u32, column: u32, value: f32) { {{ b.name }}[{{ at }}] = value; }
#elif b.lanes and b.element == "vec4f"
fn load_{{ b.name }}(row: u32, wanted: u32) -> vec4f {
    let column = min(wanted, {{ b.width - 4 }}u);
    return select(vec4f(), {{ b.name }}[({{ at }}) / 4u], column == wanted);
}
fn store_{{ b.name }}(row: u32, column: u32, value: vec4f) {
    if column < {{ b.width }}u { {{ b.name }}[({{ at }}) / 4u] = value; }
}
#elif b.lanes
fn load_{{ b.name }}(row: u32, column: u32) -> vec4f {
    var value = vec4f();
    #for i in range(4)
    if column + {{ i }}u < {{ b.width }}u { value[{{ i }}] = {{ b.name }}[{{ at }} + {{ i }}u]; }
    #endfor
    return value;
}
fn store_{{ b.name }}(row: u32, column: u32, value: vec4f) {
    #for i in range(4)
    if column + {{ i }}u < {{ b.width }}u { {{ b.name }}[{{ at }} + {{ i }}u] = value[{{ i }}]; }
    #endfor
}
#endif
#endfor

#if params
struct Params { {{ params | join(": u32, ") }}: u32 }
@group(0) @binding({{ bindings | length }}) var<uniform> params: Params;
#endif

var<private> lane: u32;  // the thread's number in its workgroup
var<private> group: vec3u;  // the workgroup's place in the grid
var<private> subgroup_size: u32;

fn ceil_div(a: u32, b: u32) -> u32 { return (a + b - 1u) / b; }
#if "constants" in bound
fn constant(start: u32, index: u32) -> f32 { return constants[start + index / 4u][index % 4u]; }
#endif

#include template

@compute @workgroup_size(THREADS)
fn entry(
    @builtin(local_invocation_index) index: u32,
    @builtin(workgroup_id) id: vec3u,
    #if SUBGROUPS
    @builtin(subgroup_size) size: u32,
    #endif
) {
    lane = index;
    group = id{{ " + vec3u(params.origin_x, params.origin_y, params.origin_z)" if "origin_x" in params }};
    subgroup_size = {{ "size" if SUBGROUPS else "1u" }};
    main();
}
