// Attention's prologue. A workgroup takes one head of one of the SOURCES: it applies the bias, the norm, RoPE
// and the cache's Hadamard transform, and writes a query to `out`, or a key or a value to the KV cache.
#import "core/teams.wgsl" as teams with context
#import "attention/cache.wgsl" as cache with context
#include "core/batch.wgsl"
#if FREQUENCIES is not none
#include "attention/rotary.wgsl"
#endif
{{ teams.exchange() }}
{{ teams.reduction("head_sum", "sum", "f32", THREADS) }}
{{ teams.reduction("block_max", "max", "vec2f", 8) }}
var<workgroup> shared_codes: array<u32, {{ THREADS }}>;

fn largest(value: vec4f) -> f32 { return max(max(value.x, value.y), max(value.z, value.w)); }

#for s in SOURCES
#set i = loop.index0
{{ teams.hadamard("rotate%d" % i, s.block) }}
#if s.kind
{{ cache.writer("pool%d_" % i, s.kind, s.dim) }}
#endif

fn take{{ i }}(row: u32, head: u32) {
    let run = min(lane, {{ s.dim // 4 - 1 }}u);
    var value = load_source{{ i }}(row, head * {{ s.dim }}u + 4u * run);
    #if s.biased
    value += constants[BIAS{{ i }} + head * {{ s.dim // 4 }}u + run];
    #endif
    #if s.eps is not none
    let squares = head_sum(select(0.0, dot(value, value), run == lane));
    value *= inverseSqrt(squares / {{ s.dim }}.0 + {{ s.eps }}) * constants[GAIN{{ i }} + run];
    #endif
    #if s.query_scale
    value *= 1.0 + {{ s.query_scale.rate }} * log(f32(1u + position_of(row) / {{ s.query_scale.period }}u));
    #endif
    #if s.turned
    value = rope(value, {{ "vec3u(position_of(row))" if AXES is none else "coordinates_of(row)" }});
    #endif
    value = rotate{{ i }}(value);
    #if s.kind
    let slot = slot_of_row(row);
    store_pool{{ i }}_({{ cache.vector_of("slot", "head") }}, value);
    #else
    if run == lane { store_out(row, head * OUT_DIM + {{ s.start }}u + 4u * run, value); }
    #endif
}
#endfor

fn main() {
    if is_padding(group.y) { return; }
    var head = group.x;
    #for s in SOURCES
    if head < {{ s.heads }}u {
        take{{ loop.index0 }}(group.y, head);
        return;
    }
    head -= {{ s.heads }}u;
    #endfor
}
