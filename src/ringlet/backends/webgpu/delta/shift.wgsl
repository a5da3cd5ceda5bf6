// Gives each token the row before it. A thread takes one column of one sequence.
#include "core/batch.wgsl"

fn main() {
    let column = group.x * THREADS + lane;
    let span = span_of(group.y);
    if column >= WIDTH || span.count == 0u { return; }
    var earlier = select(last[span.read_slot * WIDTH + column], 0.0, span.past == 0u);
    for (var row = span.row; row < span.row + span.count; row++) {
        store_out(row, column, earlier);
        earlier = load_x(row, column);
    }
    last[span.write_slot * WIDTH + column] = earlier;
}
