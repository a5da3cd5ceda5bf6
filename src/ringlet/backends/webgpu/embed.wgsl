// Looks up a row of the table for each of the step's ids. A thread decodes four columns.
#include "matmul/decode.wgsl"

fn main() {
    let run = group.x * THREADS + lane;
    var id = table[params.ids + group.y];
    if i32(id) < 0 { id = latest[~id]; }
    if run >= 8u * UNITS || !has_quad(id / 4u) { return; }
    let row = vec4f(vec4u(0, 1, 2, 3) == vec4u(id % 4u));
    store_out(group.y, 4u * run, row * values(start_of(id / 4u), run / 8u, run % 8u));
}
