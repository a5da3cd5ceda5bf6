// Joins the slices of one query's attention, which `flash.wgsl` wrote, and undoes the values' rotation.
#import "core/teams.wgsl" as teams with context
#include "core/batch.wgsl"
#include "epilogue.wgsl"
{{ teams.hadamard("rotate", BLOCK) }}
{{ teams.reduction("highest", "max", "f32", THREADS) }}
{{ teams.reduction("summed", "sum", "f32", THREADS) }}
var<workgroup> shares: array<f32, {{ THREADS }}>;
const PITCH = 1u + VALUE_DIM / 4u;

fn main() {
    let row = params.first_row + group.y;
    if is_padding(row) { return; }
    let start = (group.y * HEADS + group.x) * params.slices * PITCH;
    var slice = vec2f(LOWEST, 0);
    if lane < params.slices { slice = partial[start + lane * PITCH].xy; }
    let sink = {{ "LOWEST" if SINKS is none else "constant(SINKS, group.x)" }};
    let peak = max(highest(slice.x), sink);
    let share = exp(max(slice.x - peak, -80.0)) * slice.y;
    shares[lane] = share;
    workgroupBarrier();
    let total = summed(share){{ " + exp(sink - peak)" if SINKS is not none }};
    let run = min(lane, PITCH - 2u);
    var sum = vec4f();
    for (var i = 0u; i < params.slices; i += 4u) {
        // A slice without keys has left its values unwritten. Loading four at once hides their latency.
        #for j in range(4)
        let values{{ j }} = partial[start + min(i + {{ j }}u, params.slices - 1u) * PITCH + 1u + run];
        #endfor
        #for j in range(4)
        sum += select(vec4f(), values{{ j }}, shares[i + {{ j }}u] > 0.0) * shares[i + {{ j }}u];
        #endfor
    }
    let value = rotate(sum / max(total, 1e-30));
    finish_out0(row, select(WIDTH, group.x * VALUE_DIM + 4u * run, run == lane), value);
}
