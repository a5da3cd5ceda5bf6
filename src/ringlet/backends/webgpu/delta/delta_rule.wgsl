// The gated delta rule. The vectors are k and q, and a row's channel is v.
#include "delta/state.wgsl"

fn channel_starts() -> vec3u {
    let key_head = select(group.y % KEY_HEADS, group.y / (HEADS / KEY_HEADS), GROUPED);
    return vec3u(KEY_HEADS + key_head, key_head, 2u * KEY_HEADS + group.y) * COLUMNS;
}

// Returns the decay and beta.
fn token_terms(row: u32) -> vec2f {
    let step = softplus(load_alpha(row, group.y) + constant(BIAS, group.y));
    return vec2f(exp(constant(RATE, group.y) * step), sigmoid1(load_beta(row, group.y)));
}

fn row_gate(row: u32, channel: u32) -> f32 { return {{ COLUMNS ** -0.5 }}; }
fn vector_factors(squares: vec2f) -> vec2f { return inverseSqrt(vector_sums(squares) + EPS); }

fn advance(terms: vec2f, v: f32) -> f32 {
    decay_and_add(terms.x, terms.y * (v - terms.x * state_times(0u)));
    return state_times(1u);
}
