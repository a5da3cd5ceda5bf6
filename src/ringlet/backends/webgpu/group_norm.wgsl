// A workgroup normalizes one group of WIDTH columns. With a BIAS it is LayerNorm, which removes the mean.
#import "core/teams.wgsl" as teams with context
{{ teams.reduction("group_sum", "sum", "f32", THREADS) }}

fn summed(i: u32) -> f32 {
    let column = group.x * WIDTH + i;
    return load_a(group.y, column){{ " + load_b(group.y, column)" if "b" in bound }};
}

fn main() {
    var mean = 0.0;
    #if BIAS is not none
    for (var i = lane; i < WIDTH; i += THREADS) { mean += summed(i); }
    mean = group_sum(mean) / f32(WIDTH);
    #endif
    var squares = 0.0;
    for (var i = lane; i < WIDTH; i += THREADS) { squares += (summed(i) - mean) * (summed(i) - mean); }
    let factor = inverseSqrt(group_sum(squares) / f32(WIDTH) + EPS);
    for (var i = lane; i < WIDTH; i += THREADS) {
        let column = group.x * WIDTH + i;
        var value = (summed(i) - mean) * factor * constant(GAIN, column % GAINS);
        #if BIAS is not none
        value += constant(BIAS, i);
        #endif
        store_out(group.y, column, value);
    }
}
