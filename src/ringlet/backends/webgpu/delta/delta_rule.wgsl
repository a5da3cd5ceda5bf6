// The gated delta rule, token by token. The lengths of q and k are summed along with their products.
#import "core/teams.wgsl" as teams with context
#include "delta/state.wgsl"
{{ teams.reduction("row_sums", "sum", "vec4f", LANES) }}
{{ teams.reduction("row_sum", "sum", "f32", LANES) }}
#set runs = range(COLUMNS // 4 // LANES)

fn main() {
    let span = span_of(group.z);
    if span.count == 0u { return; }
    let head = group.y;
    let key_head = select(head % KEY_HEADS, head / (HEADS / KEY_HEADS), GROUPED);
    let starts = vec3u(key_head, KEY_HEADS + key_head, 2u * KEY_HEADS + head) * COLUMNS;  // of q, k and v
    load_state(span);
    prepare(span, starts);
    for (var row = span.row; row < span.row + span.count; row++) {
        var products = vec4f();  // the state by k and by q, then k by k, and q by q
        var overlap = 0.0;
        #for run in runs
        let q{{ run }} = load_run(row, starts, 0u, {{ run }}u);
        let k{{ run }} = load_run(row, starts, 1u, {{ run }}u);
        #endfor
        let v = load_own(row, starts);
        let decay = exp(constant(RATE, head) * softplus(load_alpha(row, head) + constant(BIAS, head)));
        let gate = sigmoid1(load_beta(row, head));
        #for run in runs
        products += vec4f(dot(state[{{ run }}], k{{ run }}), dot(state[{{ run }}], q{{ run }}), dot(k{{ run }}, k{{ run }}), dot(q{{ run }}, q{{ run }}));
        overlap += dot(k{{ run }}, q{{ run }});
        #endfor
        products = row_sums(products);
        let to_unit = inverseSqrt(products.zw + EPS);
        let update = gate * (v - decay * products.x * to_unit.x) * to_unit.x;
        let read = (decay * products.y + update * row_sum(overlap)) * to_unit.y * {{ COLUMNS ** -0.5 }};
        #for run in runs
        state[{{ run }}] = decay * state[{{ run }}] + update * k{{ run }};
        #endfor
        if lane % LANES == 0u && has_row() { store_out(row, head * ROWS + own_row(), read); }
    }
    store_state(span);
}
