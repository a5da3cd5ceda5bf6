// A workgroup finds one row's logprob of its token, and its TOP likeliest tokens with theirs.
#import "core/teams.wgsl" as teams with context
{{ teams.reduction("largest", "max", "f32", THREADS) }}
{{ teams.reduction("total", "sum", "f32", THREADS) }}
{{ teams.reduction("first", "min", "u32", THREADS) }}

struct Candidate { logit: f32, token: u32 }

// Returns the likeliest of this thread's tokens among those that rank after `last`.
fn best_after(last: Candidate) -> Candidate {
    var found = Candidate(LOWEST, WIDTH);
    for (var token = lane; token < WIDTH; token += THREADS) {
        let logit = load_logits(group.x, token);
        let is_after = logit < last.logit || (logit == last.logit && token > last.token);
        if is_after && logit > found.logit { found = Candidate(logit, token); }
    }
    return found;
}

fn main() {
    let row = group.x;
    var mine = best_after(Candidate(-LOWEST, 0u));
    let peak = largest(mine.logit);
    var sum = 0.0;
    for (var token = lane; token < WIDTH; token += THREADS) { sum += exp(load_logits(row, token) - peak); }
    let shift = log(total(sum));
    if lane == 0u { own[row] = load_logits(row, tokens[row]) - peak - shift; }
    for (var rank = 0u; rank < TOP; rank++) {
        let logit = largest(mine.logit);
        let token = first(select(WIDTH, mine.token, mine.logit == logit));
        if lane == 0u {
            ids[row * TOP + rank] = min(token, WIDTH - 1u);
            best[row * TOP + rank] = logit - peak - shift;
        }
        if token == mine.token { mine = best_after(mine); }
    }
}
