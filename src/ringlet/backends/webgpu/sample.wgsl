// A workgroup samples one row, in llama.cpp's order: penalties, top-k, top-p, min-p, then the temperature.
// Each cut is found by bisection. Under a small top-k, each thread first keeps its few candidates, so that
// the bisections read no memory.
#import "core/teams.wgsl" as teams with context
#include "core/arithmetic.wgsl"
{{ teams.reduction("largest", "max", "f32", THREADS) }}
{{ teams.reduction("first", "min", "u32", THREADS) }}
{{ teams.reduction("total", "sum", "f32", THREADS) }}
const KEPT = 4u;

var<private> kept_logits: vec4f;
var<private> kept_tokens: vec4u;
var<private> is_narrowed: bool;
var<private> peak: f32;

fn setting(i: u32) -> u32 { return settings[group.x * FIELDS + i]; }
fn number(i: u32) -> f32 { return bitcast<f32>(setting(i)); }

fn logit_of(wanted: u32) -> f32 {
    let token = min(wanted, WIDTH - 1u);
    let is_allowed = (allowed[token / 4u] >> (token % 4u * 8u)) % 256u != 0u;
    return select(LOWEST, max(load_logits(group.x, token), LOWEST), is_allowed & (token == wanted));
}

// Repeats its body for each of this thread's tokens, with `token` and `logit`. Eight loads overlap.
#macro each_token()
for (var base = lane; base < WIDTH; base += 8u * THREADS) {
    #for i in range(8)
    let logit{{ i }} = logit_of(base + {{ i }}u * THREADS);
    #endfor
    #for i in range(8)
    {
        let token = base + {{ i }}u * THREADS;
        let logit = logit{{ i }};
        {{ caller() }}
    }
    #endfor
}
#endmacro

fn remembered(i: u32) -> u32 {
    let token = settings[setting(1u) + i];
    if i32(token) < 0 { return latest[~token]; }
    return token;
}

fn penalize() {
    let length = setting(2u);
    let row = group.x * WIDTH;
    for (var i = lane; i < length; i += THREADS) { atomicStore(&counts[row + remembered(i)], 0u); }
    storageBarrier();
    for (var i = lane; i < length; i += THREADS) { atomicAdd(&counts[row + remembered(i)], 1u); }
    storageBarrier();
    for (var i = lane; i < length; i += THREADS) {
        let token = remembered(i);
        let count = atomicExchange(&counts[row + token], 0u);
        if count > 0u {
            let logit = load_logits(group.x, token);
            let lowered = select(logit * number(8u), logit / number(8u), logit > 0.0);
            store_logits(group.x, token, lowered - f32(count) * number(10u) - number(9u));
        }
    }
    storageBarrier();
}

// Keeps the tokens that may be among the best `k`: no worse than the k-th best of the threads' own best.
fn narrow(best: f32, k: u32) {
    var cut = 0u;
    for (var bit = 1u << 31u; bit >= 1u << 16u; bit >>= 1u) {
        if total(f32(ordered(best) >= (cut | bit))) >= f32(k) { cut |= bit; }
    }
    var count = 0u;
    kept_logits = vec4f(LOWEST);
    if ordered(best) >= cut {
        #call each_token()
        if ordered(logit) >= cut && logit > LOWEST {
            kept_logits = vec4f(logit, kept_logits.xyz);
            kept_tokens = vec4u(token, kept_tokens.xyz);
            count++;
        }
        #endcall
    }
    is_narrowed = largest(f32(count)) <= f32(KEPT);
}

fn weight(logit: f32, token: u32, cut: u32, stop: u32, coldness: f32) -> f32 {
    let is_counted = (ordered(logit) >= cut) & (logit > LOWEST) & (token < stop);
    return select(0.0, exp(max(logit - peak, -1e30) * coldness), is_counted);
}

// Sums `exp((logit - peak) * coldness)` over the tokens under `stop` whose ordered logits reach `cut`.
fn mass(cut: u32, stop: u32, coldness: f32) -> f32 {
    var sum = 0.0;
    if is_narrowed {
        #for i in range(4)
        sum += weight(kept_logits[{{ i }}], kept_tokens[{{ i }}], cut, stop, coldness);
        #endfor
    } else {
        #call each_token()
        sum += weight(logit, token, cut, stop, coldness);
        #endcall
    }
    return total(sum);
}

// Returns the highest cut that keeps this much mass.
fn cut_for(wanted: f32, coldness: f32) -> u32 {
    var cut = 0u;
    for (var bit = 1u << 31u; bit > 0u; bit >>= 1u) {
        if mass(cut | bit, WIDTH, coldness) >= wanted { cut |= bit; }
    }
    return min(cut, ordered(peak));
}

fn draw(best: f32) -> u32 {
    let k = setting(3u);
    var cut = 0u;
    if k > 0u && k <= THREADS / 2u { narrow(best, k); }
    if k > 0u && k < WIDTH { cut = cut_for(f32(k) - 0.5, 0.0); }
    if number(6u) < 1.0 { cut = max(cut, cut_for(number(6u) * mass(cut, WIDTH, 1.0), 1.0)); }
    if number(7u) > 0.0 { cut = max(cut, ordered(peak + min(log(number(7u)), 0.0))); }
    let coldness = 1.0 / max(number(5u), 1e-7);
    let wanted = min(number(4u), 0.9999999) * mass(cut, WIDTH, coldness);
    var token = 0u;
    for (var bit = 1u << firstLeadingBit(WIDTH); bit > 0u; bit >>= 1u) {
        if mass(cut, token | bit, coldness) <= wanted { token |= bit; }
    }
    return token;
}

fn main() {
    let slot = setting(0u);
    if i32(slot) < 0 { return; }
    if setting(2u) > 0u { penalize(); }
    var best = LOWEST;
    var best_token = 0u;
    #call each_token()
    if logit > best {
        best = logit;
        best_token = token;
    }
    #endcall
    peak = largest(best);
    var token = first(select(WIDTH, best_token, best == peak));
    if number(5u) > 0.0 {
        let drawn = draw(best);
        token = select(token, drawn, drawn < WIDTH);
    }
    if lane == 0u { latest[slot] = token; }
}
