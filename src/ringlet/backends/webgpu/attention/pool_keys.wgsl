// Caches a token's key for the indexer and, if the token ends a block, that block's key.
#import "core/teams.wgsl" as teams with context
#include "core/batch.wgsl"
#include "attention/rotary.wgsl"
{{ teams.reduction("head_sum", "sum", "f32", THREADS) }}
const RUNS = DIM / 4u;

fn main() {
    let row = group.x;
    if is_padding(row) { return; }
    let slot = slot_of_row(row);
    let run = min(lane, RUNS - 1u);
    if run == lane { cached[slot * RUNS + run] = load_k(row, 4u * run); }
    if slot % BLOCK != BLOCK - 1u { return; }
    // The keys of this step come from its input, since other workgroups are still caching them.
    let fresh = row - span_of_row(row).row;
    var mean = vec4f();
    for (var back = 0u; back < BLOCK; back++) {
        if back <= fresh { mean += load_k(row - back, 4u * run); } else { mean += cached[(slot - back) * RUNS + run]; }
    }
    mean /= f32(BLOCK);
    let squares = head_sum(select(0.0, dot(mean, mean), run == lane));
    let normed = mean * inverseSqrt(squares / f32(DIM) + EPS) * constants[GAIN + run];
    let key = rope(normed, vec3u(position_of(row) + 1u - BLOCK));
    if run == lane { pooled[slot / BLOCK * RUNS + run] = key; }
}
