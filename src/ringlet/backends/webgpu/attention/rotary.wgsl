// RoPE, for a workgroup whose thread `i` has elements `4 i` to `4 i + 3` of a head.
var<workgroup> unturned: array<f32, {{ 4 * THREADS }}>;

// Returns the cosines and the sines. WGSL promises its own only to 11 bits, and only up to π.
fn turn(angle: vec4f) -> mat2x4f {
    let turns = round(angle * 0.15915494309);
    let x = fma(turns, vec4f(1.7484555e-7), fma(turns, vec4f(-6.2831855), angle)) / 4.0;
    let q = x * x;
    let c = 1.0 - q * (1.0 / 2.0 - q * (1.0 / 24.0 - q * (1.0 / 720.0 - q / 40320.0)));
    let s = x * (1.0 - q * (1.0 / 6.0 - q * (1.0 / 120.0 - q * (1.0 / 5040.0 - q / 362880.0))));
    let cosine = c * c - s * s;
    let sine = 2.0 * c * s;
    return mat2x4f(cosine * cosine - sine * sine, 2.0 * cosine * sine);
}

// The token has the same position on all three axes, unless it belongs to a picture.
fn rope(value: vec4f, position: vec3u) -> vec4f {
    workgroupBarrier();
    #for i in range(4)
    unturned[4u * lane + {{ i }}u] = value[{{ i }}];
    #endfor
    workgroupBarrier();
    let columns = 4u * lane + vec4u(0, 1, 2, 3);
    let turning = min(columns, vec4u(2u * PAIRS - 1u));
    #if ADJACENT
    let pair = turning / 2u;
    let partner = turning ^ vec4u(1);
    #else
    let pair = turning % PAIRS;
    let partner = (turning + PAIRS) % (2u * PAIRS);
    #endif
    var angle: vec4f;
    var other: vec4f;
    #for i in range(4)
    angle[{{ i }}] = f32(position[{{ 0 if AXES is none else "u32(constant(AXES, pair[%d]))" % i }}]) * constant(FREQUENCIES, pair[{{ i }}]);
    other[{{ i }}] = unturned[partner[{{ i }}]];
    #endfor
    let by = turn(angle);
    return select(value, (value * by[0] + select(other, -other, partner > turning) * by[1]) * MAGNITUDE, columns == turning);
}
