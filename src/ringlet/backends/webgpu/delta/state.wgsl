// What the delta rule and the selective scan share. A head's state is `[ROWS, COLUMNS]`. A team of LANES
// threads keeps one row in registers while it goes through a sequence's tokens.
#include "core/arithmetic.wgsl"
#include "core/batch.wgsl"
const RUNS = COLUMNS / 4u / LANES;  // runs of four columns that a thread keeps
var<private> state: array<vec4f, RUNS>;

fn own_row() -> u32 { return min(group.x * (THREADS / LANES) + lane / LANES, ROWS - 1u); }
fn has_row() -> bool { return group.x * (THREADS / LANES) + lane / LANES < ROWS; }
fn own_column(run: u32) -> u32 { return 4u * (run * LANES + lane % LANES); }
fn state_at(slot: u32, run: u32) -> u32 { return (((slot * HEADS + group.y) * ROWS + own_row()) * COLUMNS + own_column(run)) / 4u; }

fn load_state(span: Span) {
    if span.past == 0u { return; }
    #for run in range(COLUMNS // 4 // LANES)
    state[{{ run }}] = states[state_at(span.read_slot, {{ run }}u)];
    #endfor
}

fn store_state(span: Span) {
    if !has_row() { return; }
    #for run in range(COLUMNS // 4 // LANES)
    states[state_at(span.write_slot, {{ run }}u)] = state[{{ run }}];
    #endfor
}

// A head reads two vectors of COLUMNS channels, and a channel for each row. `starts` has the first of each.
#if "rings" in bound
#include "delta/ring.wgsl"
var<workgroup> convolved: array<f32, {{ 2 * COLUMNS + THREADS // LANES }}>;

// In a step of decodes the workgroup convolves the channels that it reads, which saves a launch.
fn prepare(span: Span, starts: vec3u) {
    #for first in range(0, 2 * COLUMNS + THREADS // LANES, THREADS)
    {
        let i = min({{ first }}u + lane, 2u * COLUMNS + THREADS / LANES - 1u);
        let in_vectors = select(starts.y + i - COLUMNS, starts.x + i, i < COLUMNS);
        let channel = select(starts.z + min(group.x * (THREADS / LANES) + i - 2u * COLUMNS, ROWS - 1u), in_vectors, i < 2u * COLUMNS);
        open_window(span, channel, 0u);
        convolved[i] = convolve(span.row, channel);
        if group.x == 0u || i >= 2u * COLUMNS { keep_window(span, channel); }
    }
    #endfor
    workgroupBarrier();
}

fn load_run(row: u32, starts: vec3u, vector: u32, run: u32) -> vec4f {
    let at = vector * COLUMNS + own_column(run);
    return vec4f(convolved[at], convolved[at + 1u], convolved[at + 2u], convolved[at + 3u]);
}

fn load_own(row: u32, starts: vec3u) -> f32 { return convolved[2u * COLUMNS + lane / LANES]; }
#else
fn prepare(span: Span, starts: vec3u) {}
fn load_run(row: u32, starts: vec3u, vector: u32, run: u32) -> vec4f { return load_mixed(row, starts[vector] + own_column(run)); }
fn load_own(row: u32, starts: vec3u) -> f32 { return load_mixed(row, starts.z + own_row() / 4u * 4u)[own_row() % 4u]; }
#endif
