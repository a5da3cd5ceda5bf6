// A workgroup lists one expert's pairs. `sorted` is each expert's start and stop, then the pairs by expert.
// The order within an expert varies, but no product depends on it.
#import "core/teams.wgsl" as teams with context
{{ teams.reduction("counted", "sum", "vec2u", THREADS) }}
var<workgroup> placed: array<atomic<u32>, 1>;

fn expert_of(pair: u32) -> u32 { return routes[pair / TOP_K * ROUTES_WIDTH + pair % TOP_K]; }

fn main() {
    let expert = group.x;
    let pairs = table[0] * TOP_K;
    var bounds = vec2u();
    for (var pair = lane; pair < pairs; pair += THREADS) { bounds += vec2u(u32(expert_of(pair) < expert), u32(expert_of(pair) <= expert)); }
    bounds = counted(bounds);
    if lane == 0u {
        sorted[2u * expert] = bounds.x;
        sorted[2u * expert + 1u] = bounds.y;
        atomicStore(&placed[0], bounds.x);
    }
    workgroupBarrier();
    for (var pair = lane; pair < pairs; pair += THREADS) {
        if expert_of(pair) == expert { sorted[2u * EXPERTS + atomicAdd(&placed[0], 1u)] = pair; }
    }
}
