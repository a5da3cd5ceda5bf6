// A workgroup routes one token. Its row of routes is its TOP_K experts, then their weights.
// Keys are compared as integers, so that even a padding row of NaN gets experts that exist and differ.
#import "core/teams.wgsl" as teams with context
#include "core/arithmetic.wgsl"
{{ teams.reduction("largest", "max", "f32", THREADS) }}
{{ teams.reduction("total", "sum", "f32", THREADS) }}
var<workgroup> keys: array<u32, {{ EXPERTS }}>;
var<workgroup> ratings: array<u32, {{ GROUPS }}>;
var<workgroup> chosen: array<u32, {{ TOP_K }}>;
var<private> peak: f32;
var<private> sum: f32;

fn logit(expert: u32) -> f32 { return load_logits(group.x, expert) + constant(BIAS, expert); }
fn score(expert: u32) -> f32 { return {{ "sigmoid1(logit(expert))" if SIGMOID else "exp(logit(expert) - peak) / sum" }}; }

fn key(expert: u32) -> f32 {
    return {{ "logit" if PLAIN else "score" }}(expert){{ " + constant(STEERING, expert)" if STEERING is not none }};
}

fn main() {
    #if not SIGMOID
    peak = LOWEST;
    for (var expert = lane; expert < EXPERTS; expert += THREADS) { peak = max(peak, logit(expert)); }
    peak = largest(peak);
    for (var expert = lane; expert < EXPERTS; expert += THREADS) { sum += exp(logit(expert) - peak); }
    sum = total(sum);
    #endif
    #if GROUPS > 1
    let size = EXPERTS / GROUPS;
    for (var run = lane; run < GROUPS; run += THREADS) {
        var best = vec2f(LOWEST);
        for (var i = 0u; i < size; i++) {
            let own = key(run * size + i);
            best = vec2f(max(best.x, own), max(best.y, min(best.x, own)));
        }
        ratings[run] = ordered(best.x + best.y);
    }
    workgroupBarrier();
    #endif
    for (var expert = lane; expert < EXPERTS; expert += THREADS) {
        var ahead = 0u;
        #if GROUPS > 1
        let run = expert / size;
        for (var i = 0u; i < GROUPS; i++) { ahead += u32(ratings[i] > ratings[run] || (ratings[i] == ratings[run] && i < run)); }
        #endif
        keys[expert] = select(0u, ordered(key(expert)), ahead < GROUPS_USED);
    }
    workgroupBarrier();
    for (var expert = lane; expert < EXPERTS; expert += THREADS) {
        let own = keys[expert];
        var rank = 0u;
        for (var i = 0u; i < EXPERTS; i++) { rank += u32(keys[i] > own) | (u32(keys[i] == own) & u32(i < expert)); }
        if rank < TOP_K { chosen[rank] = expert; }
    }
    workgroupBarrier();
    let expert = chosen[min(lane, TOP_K - 1u)];
    var weight = select(0.0, score(expert), lane < TOP_K);
    #if RENORMALIZE
    weight /= total(weight) + TINY_SUM;
    #endif
    if lane < TOP_K {
        routes[group.x * ROUTES_WIDTH + lane] = expert;
        routes[group.x * ROUTES_WIDTH + TOP_K + lane] = bitcast<u32>(weight * SCALE);
    }
}
