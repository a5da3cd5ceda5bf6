// What a matmul multiplies. An *item* is a token or, under routes, a token with one of its TOP_K experts.
// A *slab* is HEIGHT rows of the matrix: all of it, one head's, or one part of one expert.

#if TOP_K
fn part() -> u32 { return group.z % PARTS; }
fn slab_of(expert: u32) -> u32 { return expert * EXPERT_STEP + part() * PART_STEP; }
fn input_row(item: u32) -> u32 { return item / TOP_K; }
fn input_column(item: u32) -> u32 { return item % TOP_K * WIDTH % X_WIDTH; }
fn output_column(item: u32) -> u32 { return (part() * TOP_K + item % TOP_K) * HEIGHT; }
#else
fn input_row(item: u32) -> u32 { return item; }
fn input_column(item: u32) -> u32 { return group.z * WIDTH; }
fn output_column(item: u32) -> u32 { return group.z * HEIGHT; }
#endif

const SLAB_QUADS = (HEIGHT + 3u) / 4u;

// Returns the first word of a slab's quad. Threads past the slab's end read its last.
fn quad_start(slab: u32, quad: u32) -> u32 { return start_of(slab * SLAB_QUADS + min(quad, SLAB_QUADS - 1u)); }

#if not INT8
fn load_columns(item: u32, column: u32) -> vec4f {
    return select(vec4f(), load_x(input_row(item), input_column(item) + column), WIDTH % 32u == 0u || column < WIDTH);
}
#endif

fn store_product(item: u32, slab: u32, quad: u32, product: vec4f) {
    if quad >= SLAB_QUADS || !has_quad(slab * SLAB_QUADS + quad) { return; }
    var value = product;
    #if TOP_K
    value *= constant(SCALES, slab);
    #if BIAS is not none
    value += constants[BIAS + slab * SLAB_QUADS + quad];
    #endif
    #endif
    store_y(input_row(item), output_column(item) + 4u * quad, value);
}
