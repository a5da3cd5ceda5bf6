// Mamba-2's scan, token by token.
#import "core/teams.wgsl" as teams with context
#include "delta/state.wgsl"
{{ teams.reduction("row_sum", "sum", "f32", LANES) }}

fn main() {
    let span = span_of(group.z);
    if span.count == 0u { return; }
    let head = group.y;
    let channel = head * ROWS + own_row();
    let b = HEADS * ROWS + head / (HEADS / GROUPS) * COLUMNS;
    let starts = vec3u(b, b + GROUPS * COLUMNS, head * ROWS);  // of B, C and x
    load_state(span);
    prepare(span, starts);
    for (var row = span.row; row < span.row + span.count; row++) {
        let x = load_own(row, starts);
        let z = load_z(row, channel);
        let step = softplus(load_steps(row, head) + constant(BIAS, head));
        let decay = exp(constant(RATE, head) * step);
        var read = 0.0;
        #for run in range(COLUMNS // 4 // LANES)
        state[{{ run }}] = decay * state[{{ run }}] + step * x * load_run(row, starts, 0u, {{ run }}u);
        read += dot(state[{{ run }}], load_run(row, starts, 1u, {{ run }}u));
        #endfor
        let value = (row_sum(read) + constant(SKIP, head) * x) * z * sigmoid1(z);
        if lane % LANES == 0u && has_row() { store_out(row, channel, value); }
    }
    store_state(span);
}
