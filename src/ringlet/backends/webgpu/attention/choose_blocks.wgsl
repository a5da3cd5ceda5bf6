// A workgroup scores one token's blocks, finds the COUNT-th best score by bisection, and lists the slots.
#import "core/teams.wgsl" as teams with context
#include "core/arithmetic.wgsl"
#include "core/batch.wgsl"
{{ teams.reduction("counted", "sum", "u32", THREADS) }}
{{ teams.prefix_sum("vec2u") }}

fn score(row: u32, span: Span, block: u32) -> f32 {
    let key = slot_at(span, block * BLOCK) / BLOCK * (DIM / 4u);
    var total = 0.0;
    for (var head = 0u; head < HEADS; head++) {
        var sum = vec4f();
        for (var run = 0u; run < DIM / 4u; run++) { sum += pooled[key + run] * load_q(row, head * DIM + 4u * run); }
        total += max(dot(sum, vec4f(1)), 0.0);
    }
    return total;
}

// Counts the blocks in a range whose scores are above `cut`, and those whose scores equal it.
fn tally(range: vec2u, cut: u32) -> vec2u {
    var counts = vec2u();
    for (var block = range.x; block < range.y; block++) {
        let own = scores[group.x * params.blocks + block];
        counts += vec2u(u32(own > cut), u32(own == cut));
    }
    return counts;
}

fn main() {
    let row = params.first_row + group.x;
    if is_padding(row) { return; }
    let span = span_of_row(row);
    let length = position_of(row) + 1u;
    let whole = length / BLOCK;
    let dropped = (max(whole, COUNT) - COUNT) * BLOCK;
    for (var i = select(0u, COUNT * BLOCK, dropped > 0u) + lane; i < (COUNT + 1u) * BLOCK - 1u; i += THREADS) {
        store_out(row, i, select(-1.0, f32(slot_at(span, min(dropped + i, length - 1u))), dropped + i < length));
    }
    if dropped == 0u { return; }

    // Each thread has a run of blocks, and reads only the scores that it wrote.
    let range = min(vec2u(lane, lane + 1u) * ceil_div(whole, THREADS), vec2u(whole));
    for (var block = range.x; block < range.y; block++) {
        scores[group.x * params.blocks + block] = ordered(score(row, span, block));
    }
    var cut = 0u;
    for (var bit = 1u << 31u; bit > 0u; bit >>= 1u) {
        let counts = tally(range, cut | bit);
        if counted(counts.x + counts.y) >= COUNT { cut |= bit; }
    }
    let counts = tally(range, cut);
    let ties = COUNT - counted(counts.x);
    var before = sum_before(counts);
    for (var block = range.x; block < range.y; block++) {
        let own = tally(vec2u(block, block + 1u), cut);
        if own.x == 1u || (own.y == 1u && before.y < ties) {
            let first = (before.x + min(before.y, ties)) * BLOCK;
            for (var i = 0u; i < BLOCK; i++) { store_out(row, first + i, f32(slot_at(span, block * BLOCK + i))); }
        }
        before += own;
    }
}
