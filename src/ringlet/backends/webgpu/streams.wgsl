// The three ops on COUNT residual streams of WIDTH columns. `a`, `b` and `c` are the op's inputs.
#import "core/teams.wgsl" as teams with context
#include "core/arithmetic.wgsl"

#if NAME == "read_streams"
fn main() {
    let column = group.x * THREADS + lane;
    if column >= WIDTH { return; }
    var sum = 0.0;
    for (var at = column; at < COUNT * WIDTH; at += WIDTH) { sum += sigmoid1(load_a(group.y, at)) * load_b(group.y, at); }
    store_out(group.y, column, sum);
}
#elif NAME == "write_streams"
fn main() {
    let column = group.x * THREADS + lane;
    if column >= COUNT * WIDTH { return; }
    let gate = 2.0 * sigmoid1(load_b(group.y, column / WIDTH));
    store_out(group.y, column, load_a(group.y, column) + gate * load_c(group.y, column % WIDTH));
}
#else
{{ teams.reduction("stream_sum", "sum", "f32", THREADS) }}

fn main() {
    let start = group.x * WIDTH;
    var sum = 0.0;
    for (var i = lane; i < WIDTH; i += THREADS) { sum += load_a(group.y, start + i) * load_b(group.y, start + i); }
    let agreement = stream_sum(sum) * {{ WIDTH ** -0.5 }};
    let gate = sigmoid1(sign(agreement) * sqrt(max(abs(agreement), LEAST_MATCH)));
    for (var i = lane; i < WIDTH; i += THREADS) { store_out(group.y, start + i, gate * load_c(group.y, i)); }
}
#endif
