// FlashAttention for 64 queries, as two tiled matmuls through workgroup memory. Sixteen threads share four
// queries. Each scores four of a tile's keys for them, and then weighs every sixteenth run of the values.
#import "core/teams.wgsl" as teams with context
#import "attention/cache.wgsl" as cache with context
#include "attention/work.wgsl"
{{ cache.reader("keys", KEY_TYPE, KEY_DIM) }}
{{ cache.reader("values", VALUE_TYPE, VALUE_DIM) }}
{{ teams.reduction("query_max", "max", "vec4f", 16) }}
#set parts = (VALUE_DIM + 63) // 64
const KEY_RUNS = KEY_DIM / 4u;

// This holds eight runs of each query and key, `[128, 9]`, and then the weights, `[key, 17]` by four queries.
// The spare entries spread the rows over the banks.
var<workgroup> staged: array<vec4f, 1152>;
var<workgroup> staged_values: array<vec4f, 512>;  // [32 keys, 16 runs]
var<workgroup> vectors: array<u32, 64>;
var<private> scores: mat4x4f;  // a column for each query
var<private> sums: array<mat4x4f, {{ parts }}>;

fn score_tile(work: Work) {
    scores = mat4x4f();
    let rows = lane / 8u + vec2u(0, 32);
    for (var done = 0u; done < KEY_RUNS; done += 8u) {
        let run = min(done + lane % 8u, KEY_RUNS - 1u);
        #for i in range(2)
        let q{{ i }} = prepared[index_of(work, rows[{{ i }}]) * KEY_RUNS + run] * select(0.0, SCALE, done + lane % 8u == run);
        let k{{ i }} = load_keys(vectors[rows[{{ i }}]], run);
        #endfor
        workgroupBarrier();
        #for i in range(2)
        staged[rows[{{ i }}] * 9u + lane % 8u] = q{{ i }};
        staged[(64u + rows[{{ i }}]) * 9u + lane % 8u] = k{{ i }};
        #endfor
        workgroupBarrier();
        for (var j = 0u; j < 8u; j++) {
            let at = (64u + lane % 16u) * 9u + j;
            let columns = transpose(mat4x4f(staged[at], staged[at + 144u], staged[at + 288u], staged[at + 432u]));
            #for query in range(4)
            let own{{ query }} = staged[(lane / 16u * 4u + {{ query }}u) * 9u + j];
            #for column in range(4)
            scores[{{ query }}] += columns[{{ column }}] * own{{ query }}[{{ column }}];
            #endfor
            #endfor
        }
    }
}

// Adds the tile's weighted values to the sums of one part of 16 runs.
fn weigh(part: u32, earlier: mat4x4f) -> mat4x4f {
    var sum = earlier;
    let run = min(16u * part + lane % 16u, VALUE_RUNS - 1u);
    for (var done = 0u; done < TILE; done += 32u) {
        let first = load_values(vectors[done + lane / 16u], run);
        let second = load_values(vectors[done + lane / 16u + 16u], run);
        workgroupBarrier();
        staged_values[lane] = first;
        staged_values[lane + THREADS] = second;
        workgroupBarrier();
        for (var key = 0u; key < 32u; key++) {
            let weights = staged[(done + key) * 17u + lane / 16u];
            let value = staged_values[key * 16u + lane % 16u];
            #for query in range(4)
            sum[{{ query }}] += value * weights[{{ query }}];
            #endfor
        }
    }
    return sum;
}

fn main() {
    let work = find_work();
    if work.first >= work.count { return; }
    let queries = min(QUERIES, work.count - work.first);
    let slice = open_slice(work, queries);
    if slice.x >= slice.y { return; }
    let first_query = lane / 16u * 4u;
    let keys = lane % 16u + vec4u(0, 16, 32, 48);
    var peaks = vec4f(LOWEST);
    var totals = vec4f();
    for (var start = slice.x; start < slice.y; start += TILE) {
        // A key that is masked is read from a slot that was written, so that it is finite.
        let slot = slot_at(work.span, min(start + lane % TILE, slice.y - 1u));
        if lane < TILE { vectors[lane] = {{ cache.vector_of("slot", "group.y") }}; }
        workgroupBarrier();
        score_tile(work);
        #for query in range(4)
        scores[{{ query }}] = mask(scores[{{ query }}], start + keys, range_of(work, first_query + {{ query }}u));
        #endfor
        let higher = max(peaks, query_max(vec4f(largest(scores[0]), largest(scores[1]), largest(scores[2]), largest(scores[3]))));
        let rescales = exp(max(peaks - higher, vec4f(-80)));
        peaks = higher;
        #for query in range(4)
        scores[{{ query }}] = shares_of(scores[{{ query }}], peaks[{{ query }}]);
        #for part in range(parts)
        sums[{{ part }}][{{ query }}] *= rescales[{{ query }}];
        #endfor
        #endfor
        totals = totals * rescales + vec4f(1) * scores;
        workgroupBarrier();
        #for i in range(4)
        staged[keys[{{ i }}] * 17u + lane / 16u] = transpose(scores)[{{ i }}];
        #endfor
        #for part in range(parts)
        sums[{{ part }}] = weigh({{ part }}u, sums[{{ part }}]);
        #endfor
    }

    workgroupBarrier();
    staged[lane] = totals;
    workgroupBarrier();
    totals = vec4f();
    for (var i = 0u; i < 16u; i++) { totals += staged[lane / 16u * 16u + i]; }
    #for query in range(4)
    if first_query + {{ query }}u < queries {
        let at = result_at(work, first_query + {{ query }}u);
        if lane % 16u == 0u { partial[at] = vec4f(peaks[{{ query }}], totals[{{ query }}], 0, 0); }
        #for part in range(parts)
        if {{ 16 * part }}u + lane % 16u < VALUE_RUNS {
            partial[at + {{ 1 + 16 * part }}u + lane % 16u] = sums[{{ part }}][{{ query }}] / max(totals[{{ query }}], 1e-30);
        }
        #endfor
    }
    #endfor
}
