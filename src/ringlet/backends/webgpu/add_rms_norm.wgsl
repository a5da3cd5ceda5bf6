// RMSNorm of `a`, or of `a + b`. Each workgroup sums the whole row's squares, so that none waits for another.
#import "core/teams.wgsl" as teams with context
#include "epilogue.wgsl"
{{ teams.reduction("row_sum", "sum", "f32", THREADS) }}

fn summed(column: u32) -> vec4f { return load_a(group.y, column){{ " + load_b(group.y, column)" if "b" in bound }}; }

fn main() {
    let column = (group.x * THREADS + lane) * 4u;
    let value = summed(column);
    let gain = constants[GAIN + min(column, WIDTH - 1u) / 4u];
    var squares = 0.0;
    #for start in range(0, WIDTH, 4 * THREADS)
    { let each = summed({{ start }}u + 4u * lane); squares += dot(each, each); }
    #endfor
    let normed = value * inverseSqrt(row_sum(squares) / f32(WIDTH) + EPS) * gain;
    #for end in ENDS
    finish_out{{ loop.index0 }}(group.y, column, normed);
    #endfor
    #if "b" in bound
    store_total(group.y, column, value);
    #endif
}
