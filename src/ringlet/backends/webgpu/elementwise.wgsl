// Computes `epilogue(FN(a, head_norm(b)))`, where a fixed row may stand for `a`.
#import "core/teams.wgsl" as teams with context
#include "core/arithmetic.wgsl"
#include "epilogue.wgsl"
#if HEAD
{{ teams.reduction("head_sum", "sum", "f32", HEAD // 4) }}
#endif

fn tanh_gelu(x: vec4f) -> vec4f { return x * sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }
fn combine(left: vec4f, right: vec4f) -> vec4f { return {{ FN }}; }

fn main() {
    let row = group.y;
    let column = (group.x * THREADS + lane) * 4u;
    var source = column;
    #if REGROUP
    #set ratio = REGROUP[1] // REGROUP[0]
    let dim = WIDTH / {{ REGROUP[1] }}u;
    let head = column / dim;
    source = (head % {{ ratio }}u * {{ REGROUP[0] }}u + head / {{ ratio }}u) * dim + column % dim;
    #endif
    var right = load_b(row, source);
    #if HEAD
    right *= inverseSqrt(head_sum(dot(right, right)) / f32(HEAD) + EPS) * constants[GAIN + source % HEAD / 4u];
    #endif
    #if FIXED is not none
    let left = constants[FIXED + min(source, WIDTH - 1u) / 4u];
    #else
    let left = {{ "load_a(row, source)" if "a" in bound else "vec4f()" }};
    #endif
    finish_out0(row, column, combine(left, right));
}
