// FlashAttention. A *query* is one head of one token; a workgroup takes QUERIES of them that share a KV head,
// and one of the slices into which their keys are split. `merge.wgsl` joins the slices.
//
// A tile has 64 keys. Four threads score each key, sixteen keep each query's softmax, and then each thread
// weighs one run of some of the values. With LATENT, a value is also the last part of its key.
#import "core/teams.wgsl" as teams with context
#import "attention/cache.wgsl" as cache with context
#include "core/batch.wgsl"
{{ cache.reader("keys", KEY_TYPE, KEY_DIM) }}
{{ cache.reader("values", VALUE_TYPE, VALUE_DIM) }}
{{ teams.reduction("key_sum", "sum", "vec4f", 4) }}
{{ teams.reduction("query_max", "max", "f32", 16) }}
{{ teams.reduction("query_sum", "sum", "f32", 16) }}
#set query_runs = (KEY_DIM + VALUE_DIM * LATENT) // 4
#set fours = QUERIES // 4
#set sharers = [THREADS // (VALUE_DIM // 4), 16] | min
const TILE = 64u;
const QUERY_RUNS = {{ query_runs }}u;
const VALUE_RUNS = VALUE_DIM / 4u;
const SHARERS = {{ sharers }}u;  // threads that have the same run of the values

// This holds the queries, and at the end the sharers' sums for four of them.
var<workgroup> staged: array<vec4f, {{ [QUERIES * query_runs, 4 * THREADS] | max }}>;
var<workgroup> scores: array<vec4f, {{ 64 * fours }}>;  // [four queries, key]
var<workgroup> weights: array<f32, {{ 64 * QUERIES }}>;  // [key, query]
var<workgroup> vectors: array<u32, 64>;
var<workgroup> rescales: array<f32, 16>;
var<private> sums: array<vec4f, QUERIES>;

struct Work { span: Span, first: u32, count: u32 }  // `first` and `count` are of the sequence's queries

fn find_work() -> Work {
    #if LISTED
    let tiles = ceil_div(GROUP, QUERIES);
    let row = group.x / tiles;
    return Work(Span(row, 1u, 0u, 0u, 0u, 0u), group.x % tiles * QUERIES, select(GROUP, 0u, is_padding(row)));
    #elif DECODING
    let tiles = ceil_div(GROUP, QUERIES);
    let span = span_of(group.x / tiles);
    return Work(span, group.x % tiles * QUERIES, span.count * GROUP);
    #else
    var tile = group.x;
    for (var i = 0u; i < MAX_PREFILLS; i++) {
        let span = span_of(params.decodes + i);
        let tiles = ceil_div(span.count * GROUP, QUERIES);
        // The last queries have the most keys, so they start first.
        if tile < tiles { return Work(span, (tiles - 1u - tile) * QUERIES, span.count * GROUP); }
        tile -= tiles;
    }
    return Work();
    #endif
}

// Returns the start and the stop of the keys that a token of the sequence sees.
fn seen_by(span: Span, token: u32) -> vec2u {
    #if LISTED
    return vec2u(0u, LISTED);
    #else
    let position = span.past + token;
    #if RANGED
    var range = key_range_of(span.row + token);
    #else
    var range = vec2u(0u, select(span.past + span.count, position + 1u, CAUSAL));
    #endif
    #if WINDOW
    range.x = max(range.x, max(position + 1u, WINDOW) - WINDOW);
    range.y = select(min(range.y, position + WINDOW), range.y, RANGED);
    #endif
    return range;
    #endif
}

// Scores the tile's keys. One that is masked is read from a slot that was written, so that it is finite.
fn score_tile(span: Span, start: u32, stop: u32) {
    let key = lane / 4u;
    #if LISTED
    let named = load_listed(span.row, min(start + key, stop - 1u));
    let slot = select(u32(named), slot_of_row(span.row), named < 0.0);
    #else
    let slot = slot_at(span, min(start + key, stop - 1u));
    #endif
    let vector = {{ cache.vector_of("slot", "group.y") }};
    var dots: array<vec4f, {{ fours }}>;
    #for name, runs, offset in [("keys", KEY_DIM // 4, 0), ("values", VALUE_DIM // 4, KEY_DIM // 4)][:1 + LATENT]
    #set batch = gcd(runs // 4, LOADS) if runs % 4 == 0 else 1
    for (var run = lane % 4u; run < {{ runs }}u; run += {{ 4 * batch }}u) {
        #for i in range(batch)
        let k{{ i }} = load_{{ name }}(vector, run + {{ 4 * i }}u);
        #endfor
        #for i in range(batch)
        #for query in range(QUERIES)
        dots[{{ query // 4 }}][{{ query % 4 }}] += dot(k{{ i }}, staged[{{ query * query_runs + offset + 4 * i }}u + run]);
        #endfor
        #endfor
    }
    #endfor
    #for four in range(fours)
    {
        let total = key_sum(dots[{{ four }}]);
        if lane % 4u == {{ four }}u { scores[{{ four }}u * TILE + key] = {{ "select(total, vec4f(LOWEST), named < 0.0)" if LISTED else "total" }}; }
    }
    #endfor
    if lane % 4u == 0u { vectors[key] = vector; }
}

fn weigh_tile() {
    #for query in range(QUERIES)
    sums[{{ query }}] *= rescales[{{ query }}];
    #endfor
    if lane >= SHARERS * VALUE_RUNS { return; }
    #set batch = gcd(64 // sharers, LOADS) if 64 % sharers == 0 else 1
    for (var key = lane / VALUE_RUNS; key < TILE; key += {{ batch }}u * SHARERS) {
        #for i in range(batch)
        let v{{ i }} = load_values(vectors[key + {{ i }}u * SHARERS], lane % VALUE_RUNS);
        #endfor
        #for i in range(batch)
        #for query in range(QUERIES)
        sums[{{ query }}] += v{{ i }} * weights[(key + {{ i }}u * SHARERS) * QUERIES + {{ query }}u];
        #endfor
        #endfor
    }
}

// Returns a query's number among the rows and heads that this launch serves.
fn index_of(work: Work, query: u32) -> u32 {
    let nth = min(work.first + query, work.count - 1u);
    return (work.span.row + nth / GROUP) * KV_HEADS * GROUP + group.y * GROUP + nth % GROUP;
}

// A slice's result is a run with its largest score and its sum of weights, then the mean of its values.
fn result_at(work: Work, query: u32) -> u32 {
    let index = index_of(work, query) - params.first_row * KV_HEADS * GROUP;
    return (index * params.slices + group.z) * (1u + VALUE_RUNS);
}

fn main() {
    let work = find_work();
    if work.first >= work.count { return; }
    let queries = min(QUERIES, work.count - work.first);
    let oldest = seen_by(work.span, work.first / GROUP).x;
    let newest = seen_by(work.span, (work.first + queries - 1u) / GROUP).y;
    let length = ceil_div(ceil_div(newest - oldest, TILE), params.slices) * TILE;
    let begin = oldest + group.z * length;
    let stop = min(begin + length, newest);
    if begin >= stop {
        if lane < queries { partial[result_at(work, lane)] = vec4f(LOWEST, 0, 0, 0); }
        return;
    }
    for (var i = lane; i < QUERIES * QUERY_RUNS; i += THREADS) {
        staged[i] = prepared[index_of(work, i / QUERY_RUNS) * QUERY_RUNS + i % QUERY_RUNS] * SCALE;
    }

    let query = min(lane / 16u, QUERIES - 1u);
    let range = seen_by(work.span, min(work.first + query, work.count - 1u) / GROUP);
    var peak = LOWEST;
    var total = 0.0;
    for (var start = begin; start < stop; start += TILE) {
        workgroupBarrier();
        score_tile(work.span, start, stop);
        workgroupBarrier();
        let own = lane % 16u + vec4u(0, 16, 32, 48);
        var masked: vec4f;
        #for i in range(4)
        masked[{{ i }}] = scores[query / 4u * TILE + own[{{ i }}]][query % 4u];
        #endfor
        masked = select(vec4f(LOWEST), masked, start + own - range.x < vec4u(range.y - range.x));
        let higher = max(peak, query_max(max(max(masked.x, masked.y), max(masked.z, masked.w))));
        let shares = select(vec4f(), exp(max(masked - higher, vec4f(-80))), masked > vec4f(LOWEST));
        let rescale = exp(max(peak - higher, -80.0));
        total = total * rescale + dot(shares, vec4f(1));
        peak = higher;
        if lane / 16u < QUERIES {
            #for i in range(4)
            weights[own[{{ i }}] * QUERIES + query] = shares[{{ i }}];
            #endfor
            if lane % 16u == 0u { rescales[query] = rescale; }
        }
        workgroupBarrier();
        weigh_tile();
    }

    total = query_sum(total);
    workgroupBarrier();
    if lane % 16u == 0u && lane / 16u < queries {
        partial[result_at(work, query)] = vec4f(peak, total, 0, 0);
        rescales[query] = 1.0 / max(total, 1e-30);
    }
    #for four in range(fours)
    workgroupBarrier();
    #for i in range(4)
    staged[{{ i }}u * THREADS + lane] = sums[{{ 4 * four + i }}];
    #endfor
    workgroupBarrier();
    for (var i = lane; i < 4u * VALUE_RUNS && {{ 4 * four }}u + i / VALUE_RUNS < queries; i += THREADS) {
        var sum = vec4f();
        for (var sharer = 0u; sharer < SHARERS; sharer++) {
            sum += staged[i / VALUE_RUNS * THREADS + sharer * VALUE_RUNS + i % VALUE_RUNS];
        }
        partial[result_at(work, {{ 4 * four }}u + i / VALUE_RUNS) + 1u + i % VALUE_RUNS] = sum * rescales[{{ 4 * four }}u + i / VALUE_RUNS];
    }
    #endfor
}
