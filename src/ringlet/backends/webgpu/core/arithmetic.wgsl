// Functions that stay finite under fast math, where an overflow is undefined.

fn sigmoid(x: vec4f) -> vec4f { return 1.0 / (1.0 + exp(min(-x, vec4f(80)))); }
fn sigmoid1(x: f32) -> f32 { return sigmoid(vec4f(x)).x; }
fn silu(x: vec4f) -> vec4f { return x * sigmoid(x); }
fn safe_tanh(x: vec4f) -> vec4f { return tanh(clamp(x, vec4f(-9), vec4f(9))); }

fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));  // A GPU's logarithm is coarse near 1, so a series serves there.
    return max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e / 4.0))), e < 0.03);
}

// Maps floats to unsigned integers in the same order, for bisection.
fn ordered(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}
