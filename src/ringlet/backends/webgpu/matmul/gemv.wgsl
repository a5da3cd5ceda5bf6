// The matmul for up to ITEMS tokens, which is bound by memory. A team of LANES threads takes a quad, and
// each thread every LANES-th of its PIECES: the units or, of floats, the runs of four columns.
#import "core/teams.wgsl" as teams with context
#include "matmul/decode.wgsl"
#include "matmul/items.wgsl"
{{ teams.reduction("team_sum", "sum", "vec4f", LANES) }}
#if INT8
#include "matmul/int8.wgsl"
#endif

var<private> sums: array<vec4f, ITEMS>;

#if KIND.dtype
fn add_piece(start: u32, run: u32, first: u32, last: u32) {
    let w = values(start, run / 8u, run % 8u);
    #for i in range(ITEMS)
    sums[{{ i }}] += w * load_columns(min(first + {{ i }}u, last), 4u * run);
    #endfor
}
#elif INT8
fn add_piece(start: u32, unit: u32, first: u32, last: u32) {
    var w: Unit;
    #for j in range(8)
    w.bytes[{{ j }}] = codes(start, unit, {{ j }}u);
    #endfor
    #for half in range(2)
    w.scales[{{ half }}] = run_scales(start, 2u * unit + {{ half }}u);
    w.offsets[{{ half }}] = run_offsets(start, 2u * unit + {{ half }}u);
    #endfor
    #for i in range(ITEMS)
    {
        let item = min(first + {{ i }}u, last);
        let sides = bitcast<vec4f>(load_plane(item, unit, 2u));
        sums[{{ i }}] = add_product(sums[{{ i }}], w, load_plane(item, unit, 0u), load_plane(item, unit, 1u), sides);
    }
    #endfor
}
#else
fn add_piece(start: u32, unit: u32, first: u32, last: u32) {
    #for half in range(2)
    {
        let run = 2u * unit + {{ half }}u;
        #for j in range(4)
        let w{{ j }} = integers(start, unit, {{ 4 * half + j }}u);
        #endfor
        #for i in range(ITEMS)
        {
            #for j in range(4)
            let x{{ j }} = load_columns(min(first + {{ i }}u, last), 16u * run + {{ 4 * j }}u);
            #endfor
            let dots = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3;
            sums[{{ i }}] += dots * run_scales(start, run) - dot(x0 + x1 + x2 + x3, vec4f(1)) * run_offsets(start, run);
        }
        #endfor
    }
    #endfor
}
#endif

fn main() {
    let first = group.y * ITEMS;
    let last = {{ "table[0] - 1u" if "table" in bound else "first" }};
    if first > last { return; }
    #if TOP_K
    let slab = slab_of(routes[first / TOP_K * ROUTES_WIDTH + first % TOP_K]);
    #else
    let slab = group.z;
    #endif
    let quad = group.x * (THREADS / LANES) + lane / LANES;
    let start = quad_start(slab, quad);
    if has_quad(slab * SLAB_QUADS + quad) {
        for (var piece = lane % LANES; piece < PIECES; piece += LANES) { add_piece(start, piece, first, last); }
    }
    #for i in range(ITEMS)
    {
        let sum = team_sum(sums[{{ i }}]);
        if lane % LANES == 0u && first + {{ i }}u <= last { store_product(first + {{ i }}u, slab, quad, sum); }
    }
    #endfor
}
