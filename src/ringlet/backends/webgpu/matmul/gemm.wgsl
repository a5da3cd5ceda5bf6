// The matmul for many tokens. A workgroup takes a tile of QUADS quads by ITEMS items, and stages STEP units
// of both in workgroup memory at a time. A thread keeps the sums of OWN_QUADS quads by OWN_ITEMS items.
#include "matmul/decode.wgsl"
#include "matmul/items.wgsl"
#if INT8
#include "matmul/int8.wgsl"
#endif
const ACROSS = QUADS / OWN_QUADS;  // threads that share their items
const PITCH = QUADS + 1u;  // The spare entry spreads the staging over the banks.

#if INT8
#set halves = 2 if KIND.group == 16 else 1
var<workgroup> staged_bytes: array<vec4u, {{ STEP * 8 * (QUADS + 1) }}>;  // [unit, j, quad]
var<workgroup> staged_scales: array<vec4f, {{ STEP * halves * QUADS }}>;  // [unit, half, quad]
var<workgroup> staged_mins: array<vec4f, {{ STEP * halves * QUADS if KIND.has_min else 1 }}>;
var<workgroup> staged_x: array<vec4u, {{ 3 * ITEMS * STEP }}>;  // [plane, item, unit]
#else
#set staged = "vec4h" if F16 else "vec4f"
var<workgroup> staged_w: array<{{ staged }}, {{ STEP * 32 * (QUADS + 1) }}>;  // [column % 4, unit, j, quad]
var<workgroup> staged_x: array<vec4f, {{ ITEMS * STEP * 8 }}>;  // [item, unit, j]
#endif
var<private> sums: array<vec4f, {{ OWN_QUADS * OWN_ITEMS }}>;

// Repeats its body, so that the workgroup's threads take each `i` under `count` once.
#macro spread(count)
#for first in range(0, count, THREADS)
if {{ "true" if first + THREADS <= count else "lane < %du" % (count - first) }} {
    let i = {{ first }}u + lane;
    {{ caller() }}
}
#endfor
#endmacro

fn item_at(place: u32) -> u32 { return {{ "sorted[2u * EXPERTS + place]" if TOP_K else "place" }}; }

fn stage(slab: u32, first: u32, last: u32, done: u32) {
    let first_quad = group.x * QUADS;
    #call spread(QUADS * STEP * 8)
    let start = quad_start(slab, first_quad + i / (8u * STEP));
    let unit = min(done + i % STEP, UNITS - 1u);
    let j = i / STEP % 8u;
    let at = (i % STEP * 8u + j) * PITCH + i / (8u * STEP);
    #if INT8
    staged_bytes[at] = codes(start, unit, j);
    #else
    let columns = values(start, unit, j);
    #for column in range(4)
    staged_w[{{ column * STEP * 8 }}u * PITCH + at] = {{ staged }}(columns[{{ column }}]);
    #endfor
    #endif
    #endcall
    #if INT8
    #call spread(QUADS * STEP * halves)
    let start = quad_start(slab, first_quad + i / {{ STEP * halves }}u);
    let run = min(2u * done + i % {{ STEP * halves }}u * {{ 2 // halves }}u, 2u * UNITS - 1u);
    let at = i % {{ STEP * halves }}u * QUADS + i / {{ STEP * halves }}u;
    staged_scales[at] = run_scales(start, run);
    #if KIND.has_min
    staged_mins[at] = run_mins(start, run);
    #endif
    #endcall
    #call spread(3 * ITEMS * STEP)
    let plane = i / (ITEMS * STEP);
    let words = load_plane(item_at(min(first + i / STEP % ITEMS, last)), min(done + i % STEP, UNITS - 1u), plane);
    staged_x[i] = select(words, bitcast<vec4u>(with_total(words)), plane == 2u);
    #endcall
    #else
    #call spread(ITEMS * STEP * 8)
    staged_x[i] = load_columns(item_at(min(first + i / (8u * STEP), last)), 32u * done + i % (8u * STEP) * 4u);
    #endcall
    #endif
}

fn multiply(unit: u32) {
    let quad = lane % ACROSS;
    let item = lane / ACROSS * OWN_ITEMS;
    #if INT8
    #for q in range(OWN_QUADS)
    var w{{ q }}: Unit;
    #for j in range(8)
    w{{ q }}.bytes[{{ j }}] = staged_bytes[(unit * 8u + {{ j }}u) * PITCH + quad + {{ q }}u * ACROSS];
    #endfor
    #for half in range(halves)
    #set at = "(unit * %du + %du) * QUADS + quad + %du * ACROSS" % (halves, half, q)
    w{{ q }}.scales[{{ half }}] = staged_scales[{{ at }}];
    #if KIND.has_min
    w{{ q }}.offsets[{{ half }}] = staged_mins[{{ at }}];
    #endif
    #endfor
    #endfor
    #for i in range(OWN_ITEMS)
    {
        let at = (item + {{ i }}u) * STEP + unit;
        let low = staged_x[at];
        let high = staged_x[ITEMS * STEP + at];
        let sides = bitcast<vec4f>(staged_x[2u * ITEMS * STEP + at]);
        #for q in range(OWN_QUADS)
        sums[{{ i * OWN_QUADS + q }}] = add_product(sums[{{ i * OWN_QUADS + q }}], w{{ q }}, low, high, sides);
        #endfor
    }
    #endfor
    #else
    for (var j = 8u * unit; j < 8u * unit + 8u; j++) {
        #for q in range(OWN_QUADS)
        #for column in range(4)
        let w{{ q }}_{{ column }} = staged_w[({{ column * STEP * 8 }}u + j) * PITCH + quad + {{ q }}u * ACROSS];
        #endfor
        #endfor
        #for i in range(OWN_ITEMS)
        {
            let columns = staged_x[(item + {{ i }}u) * STEP * 8u + j];
            #for q in range(OWN_QUADS)
            #for column in range(4)
            sums[{{ i * OWN_QUADS + q }}] += vec4f(w{{ q }}_{{ column }}) * columns[{{ column }}];
            #endfor
            #endfor
        }
        #endfor
    }
    #endif
}

fn main() {
    #if TOP_K
    let expert = group.z / PARTS;
    let slab = slab_of(expert);
    let first = sorted[2u * expert] + group.y * ITEMS;
    let stop = sorted[2u * expert + 1u];
    #else
    let slab = group.z;
    let first = group.y * ITEMS;
    let stop = table[0];
    #endif
    if first >= stop { return; }
    #if SHARDED
    let lowest = slab * SLAB_QUADS + group.x * QUADS;
    if lowest + QUADS <= params.first_quad || lowest >= params.first_quad + params.quads { return; }
    #endif
    for (var done = 0u; done < UNITS; done += STEP) {
        workgroupBarrier();
        stage(slab, first, stop - 1u, done);
        workgroupBarrier();
        for (var unit = 0u; unit < {{ "STEP" if UNITS % STEP == 0 else "min(STEP, UNITS - done)" }}; unit++) { multiply(unit); }
    }
    #for i in range(OWN_ITEMS)
    {
        let place = first + lane / ACROSS * OWN_ITEMS + {{ i }}u;
        #for q in range(OWN_QUADS)
        if place < stop {
            store_product(item_at(place), slab, group.x * QUADS + lane % ACROSS + {{ q }}u * ACROSS, sums[{{ i * OWN_QUADS + q }}]);
        }
        #endfor
    }
    #endfor
}
