// Mamba-2's scan. The vectors are B and C, and a row's channel is x.
#include "delta/state.wgsl"

fn channel_starts() -> vec3u {
    let b = HEADS * ROWS + group.y / (HEADS / GROUPS) * COLUMNS;
    return vec3u(b, b + GROUPS * COLUMNS, group.y * ROWS);
}

// Returns the decay and the step.
fn token_terms(row: u32) -> vec2f {
    let step = softplus(load_steps(row, group.y) + constant(BIAS, group.y));
    return vec2f(exp(constant(RATE, group.y) * step), step);
}

fn row_gate(row: u32, channel: u32) -> f32 { return silu(vec4f(load_z(row, channel))).x; }
fn vector_factors(squares: vec2f) -> vec2f { return vec2f(1); }

fn advance(terms: vec2f, x: f32) -> f32 {
    decay_and_add(terms.x, terms.y * x);
    return state_times(1u) + constant(SKIP, group.y) * x;
}
