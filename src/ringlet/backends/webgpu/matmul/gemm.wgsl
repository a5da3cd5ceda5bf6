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

fn own_quad() -> u32 { return lane % ACROSS; }
fn own_item(i: u32) -> u32 { return lane / ACROSS * OWN_ITEMS + i; }
fn item_at(place: u32) -> u32 { return {{ "sorted[2u * EXPERTS + place]" if TOP_K else "place" }}; }

// Repeats its body with each `i` under `count` that falls to this thread. With too few, some threads repeat.
#macro spread(count, adjacent=false)
#set turns = (count + THREADS - 1) // THREADS
#for turn in range(turns)
{
    let i = ({{ "lane * %du + %du" % (turns, turn) if adjacent else "lane + %du" % (turn * THREADS) }}) % {{ count }}u;
    {{ caller(turn) }}
}
#endfor
#endmacro

// A step's inputs go through registers, so that their loads start before the barrier.
#set weight_runs = QUADS * STEP * 8
#set x_runs = ITEMS * STEP * (3 if INT8 else 8)
var<private> next_w: array<{{ "vec4u" if INT8 else "mat4x4f" }}, (QUADS * STEP * 8u + THREADS - 1u) / THREADS>;
var<private> next_x: array<{{ "vec4u" if INT8 else "vec4f" }}, {{ (x_runs + THREADS - 1) // THREADS }}>;
#if INT8
var<private> next_scales: array<mat2x4f, {{ (QUADS * STEP * halves + THREADS - 1) // THREADS }}>;
#endif

fn fetch(slab: u32, first: u32, last: u32, done: u32) {
    let first_quad = group.x * QUADS;
    #call(turn) spread(weight_runs, true)
    let start = quad_start(slab, first_quad + i / (8u * STEP));
    next_w[{{ turn }}] = {{ "codes" if INT8 else "values" }}(start, min(done + i / 8u % STEP, UNITS - 1u), i % 8u);
    #endcall
    #if INT8
    #call(turn) spread(QUADS * STEP * halves)
    let start = quad_start(slab, first_quad + i / {{ STEP * halves }}u);
    let run = min(2u * done + i % {{ STEP * halves }}u * {{ 2 // halves }}u, 2u * UNITS - 1u);
    next_scales[{{ turn }}] = mat2x4f(run_scales(start, run), run_offsets(start, run));
    #endcall
    #call(turn) spread(x_runs)
    let item = item_at(min(first + i / STEP % ITEMS, last));
    next_x[{{ turn }}] = load_plane(item, min(done + i % STEP, UNITS - 1u), i / (ITEMS * STEP));
    #endcall
    #else
    #call(turn) spread(x_runs)
    next_x[{{ turn }}] = load_columns(item_at(min(first + i / (8u * STEP), last)), 32u * done + i % (8u * STEP) * 4u);
    #endcall
    #endif
}

fn stage() {
    #call(turn) spread(weight_runs, true)
    let at = i % (8u * STEP) * PITCH + i / (8u * STEP);
    #if INT8
    staged_bytes[at] = next_w[{{ turn }}];
    #else
    #for column in range(4)
    staged_w[{{ column * STEP * 8 }}u * PITCH + at] = {{ staged }}(next_w[{{ turn }}][{{ column }}]);
    #endfor
    #endif
    #endcall
    #if INT8
    #call(turn) spread(QUADS * STEP * halves)
    let at = i % {{ STEP * halves }}u * QUADS + i / {{ STEP * halves }}u;
    staged_scales[at] = next_scales[{{ turn }}][0];
    #if KIND.has_min
    staged_mins[at] = next_scales[{{ turn }}][1];
    #endif
    #endcall
    #endif
    #call(turn) spread(x_runs)
    staged_x[i] = next_x[{{ turn }}];
    #endcall
}

fn multiply(unit: u32) {
    let quad = own_quad();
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
        let at = own_item({{ i }}u) * STEP + unit;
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
            let columns = staged_x[own_item({{ i }}u) * STEP * 8u + j];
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
        fetch(slab, first, stop - 1u, done);
        workgroupBarrier();
        stage();
        workgroupBarrier();
        for (var unit = 0u; unit < {{ "STEP" if UNITS % STEP == 0 else "min(STEP, UNITS - done)" }}; unit++) { multiply(unit); }
    }
    #for i in range(OWN_ITEMS)
    {
        let place = first + own_item({{ i }}u);
        #for q in range(OWN_QUADS)
        if place < stop {
            store_product(item_at(place), slab, group.x * QUADS + own_quad() + {{ q }}u * ACROSS, sums[{{ i * OWN_QUADS + q }}]);
        }
        #endfor
    }
    #endfor
}
