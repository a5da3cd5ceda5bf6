// What the delta rule and the selective scan share. A head's state is `[ROWS, COLUMNS]`. A team of LANES
// threads keeps one row in registers while it goes through a sequence's tokens, whose inputs are staged in
// workgroup memory, CHUNK tokens at a time.
//
// A token gives a head two vectors of COLUMNS channels, and a channel for each row. The including kernel
// defines `channel_starts()`, `token_terms(row)`, `row_gate(row, channel)`, `vector_factors(squares)` and
// `advance(terms, own)`, which updates `state` by `vectors` and returns the row's output.
#import "core/teams.wgsl" as teams with context
#include "core/arithmetic.wgsl"
#include "core/batch.wgsl"
{{ teams.reduction("row_sum", "sum", "f32", LANES) }}
{{ teams.reduction("vector_sums", "sum", "vec2f", LANES) }}
#set runs = COLUMNS // 4 // LANES
#set count = THREADS // LANES
const RUNS = {{ runs }}u;  // runs of four columns that a thread keeps
const TEAMS = {{ count }}u;
var<private> state: array<vec4f, RUNS>;
var<private> vectors: array<array<vec4f, RUNS>, 2>;
var<workgroup> staged_vectors: array<vec4f, {{ CHUNK * COLUMNS // 2 }}>;  // [token, vector, run, lane]
var<workgroup> staged_rows: array<vec2f, {{ CHUNK * count }}>;  // [token, team]: the channel, and its gate
var<workgroup> staged_terms: array<vec2f, {{ CHUNK }}>;

fn row_of(team: u32) -> u32 { return min(group.x * TEAMS + team, ROWS - 1u); }
fn own_run(run: u32) -> u32 { return run * LANES + lane % LANES; }
fn state_at(slot: u32, run: u32) -> u32 { return ((slot * HEADS + group.y) * ROWS + row_of(lane / LANES)) * (COLUMNS / 4u) + own_run(run); }

#if "rings" in bound
#include "delta/ring.wgsl"
var<workgroup> convolved: array<f32, {{ 2 * COLUMNS + count }}>;

// In a step of decodes the workgroup convolves the channels that it reads, which saves a launch.
fn convolve_channels(span: Span) {
    let starts = channel_starts();
    #for first in range(0, 2 * COLUMNS + count, THREADS)
    {
        let i = min({{ first }}u + lane, 2u * COLUMNS + TEAMS - 1u);
        let in_vectors = select(starts.y + i - COLUMNS, starts.x + i, i < COLUMNS);
        let channel = select(starts.z + row_of(i - 2u * COLUMNS), in_vectors, i < 2u * COLUMNS);
        open_window(span, channel, 0u);
        convolved[i] = convolve(span.row, channel);
        if group.x == 0u || i >= 2u * COLUMNS { keep_window(span, channel); }
    }
    #endfor
}

fn load_run(row: u32, vector: u32, run: u32) -> vec4f {
    let at = vector * COLUMNS + 4u * own_run(run);
    return vec4f(convolved[at], convolved[at + 1u], convolved[at + 2u], convolved[at + 3u]);
}

fn load_channel(row: u32, team: u32) -> f32 { return convolved[2u * COLUMNS + team]; }
#else
fn load_run(row: u32, vector: u32, run: u32) -> vec4f { return load_mixed(row, channel_starts()[vector] + 4u * own_run(run)); }
fn load_channel(row: u32, team: u32) -> f32 { return load_channels(row, channel_starts().z + row_of(team)); }
#endif

// Each team stages the vectors and the terms of one token.
fn stage(first: u32, last: u32) {
    let token = lane / LANES;
    let row = min(first + token % CHUNK, last);
    let terms = token_terms(row);
    var squares = vec2f();
    #for vector in range(2)
    #for run in range(runs)
    vectors[{{ vector }}][{{ run }}] = load_run(row, {{ vector }}u, {{ run }}u);
    squares[{{ vector }}] += dot(vectors[{{ vector }}][{{ run }}], vectors[{{ vector }}][{{ run }}]);
    #endfor
    #endfor
    for (var i = lane; i < CHUNK * TEAMS; i += THREADS) {
        let at = min(first + i / TEAMS, last);
        staged_rows[i] = vec2f(load_channel(at, i % TEAMS), row_gate(at, group.y * ROWS + row_of(i % TEAMS)));
    }
    let factors = vector_factors(squares);
    if token >= CHUNK { return; }
    #for vector in range(2)
    #for run in range(runs)
    staged_vectors[(2u * token + {{ vector }}u) * (COLUMNS / 4u) + own_run({{ run }}u)] = vectors[{{ vector }}][{{ run }}] * factors[{{ vector }}];
    #endfor
    #endfor
    if lane % LANES == 0u { staged_terms[token] = terms; }
}

fn main() {
    let span = span_of(group.z);
    if span.count == 0u { return; }
    let team = lane / LANES;
    let has_row = group.x * TEAMS + team < ROWS;
    #for run in range(runs)
    state[{{ run }}] = select(states[state_at(span.read_slot, {{ run }}u)], vec4f(), span.past == 0u);
    #endfor
    #if "rings" in bound
    convolve_channels(span);
    #endif
    let stop = span.row + span.count;
    for (var first = span.row; first < stop; first += CHUNK) {
        workgroupBarrier();
        stage(first, stop - 1u);
        workgroupBarrier();
        for (var token = 0u; token < min(CHUNK, stop - first); token++) {
            #for vector in range(2)
            #for run in range(runs)
            vectors[{{ vector }}][{{ run }}] = staged_vectors[(2u * token + {{ vector }}u) * (COLUMNS / 4u) + own_run({{ run }}u)];
            #endfor
            #endfor
            let own = staged_rows[token * TEAMS + team];
            let value = advance(staged_terms[token], own.x) * own.y;
            if lane % LANES == 0u && has_row { store_out(first + token, group.y * ROWS + row_of(team), value); }
        }
    }
    if !has_row { return; }
    #for run in range(runs)
    states[state_at(span.write_slot, {{ run }}u)] = state[{{ run }}];
    #endfor
}

// Multiplies the row of the state by one of the token's vectors.
fn state_times(vector: u32) -> f32 {
    var sum = vec4f();
    #for run in range(runs)
    sum += state[{{ run }}] * vectors[vector][{{ run }}];
    #endfor
    return row_sum(dot(sum, vec4f(1)));
}

fn decay_and_add(decay: f32, amount: f32) {
    #for run in range(runs)
    state[{{ run }}] = decay * state[{{ run }}] + amount * vectors[0][{{ run }}];
    #endfor
}
