// What the two FlashAttention kernels share. A *query* is one head of one token; a workgroup takes QUERIES of
// them that share a KV head, and one of the slices into which their keys are split. `merge.wgsl` joins those.
#include "core/batch.wgsl"
const TILE = 64u;  // keys
const VALUE_RUNS = VALUE_DIM / 4u;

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

// Returns the start and the stop of the workgroup's slice of the keys. An empty slice gets its result here.
fn open_slice(work: Work, queries: u32) -> vec2u {
    let oldest = seen_by(work.span, work.first / GROUP).x;
    let newest = seen_by(work.span, (work.first + queries - 1u) / GROUP).y;
    let length = ceil_div(ceil_div(newest - oldest, TILE), params.slices) * TILE;
    let begin = oldest + group.z * length;
    if begin >= newest && lane < queries { partial[result_at(work, lane)] = vec4f(LOWEST, 0, 0, 0); }
    return vec2u(begin, min(begin + length, newest));
}

fn range_of(work: Work, query: u32) -> vec2u { return seen_by(work.span, min(work.first + query, work.count - 1u) / GROUP); }

fn mask(scores: vec4f, keys: vec4u, range: vec2u) -> vec4f {
    return select(vec4f(LOWEST), scores, keys - range.x < vec4u(range.y - range.x));
}

fn largest(scores: vec4f) -> f32 { return max(max(scores.x, scores.y), max(scores.z, scores.w)); }
fn shares_of(masked: vec4f, peak: f32) -> vec4f { return select(vec4f(), exp(max(masked - peak, vec4f(-80))), masked > vec4f(LOWEST)); }
