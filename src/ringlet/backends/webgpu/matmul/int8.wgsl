// The product of a quad's unit with a unit of an int8 operand, which `epilogue.wgsl` lays out.

struct Unit { bytes: array<vec4u, 8>, scales: array<vec4f, 2>, offsets: array<vec4f, 2> }

fn dot_rows(rows: vec4u, column: u32) -> vec4i {
    return vec4i(
        #for row in "xyzw"
        dot4I8Packed(rows.{{ row }}, column),
        #endfor
    );
}

// Adds the product to `sum`. The sides are the operand's scale, its two halves' sums, and their total.
fn add_product(sum: vec4f, w: Unit, low: vec4u, high: vec4u, sides: vec4f) -> vec4f {
    #set has_offsets = KIND.has_min or not (CENTERED or KIND.levels or KIND.bits == 8)
    var dots = vec4i();
    #for j in range(4)
    dots += dot_rows(w.bytes[{{ j }}], low[{{ j }}]);
    #endfor
    #if KIND.group == 16
    let first = vec4f(dots) * w.scales[0];
    dots = vec4i();
    #endif
    #for j in range(4)
    dots += dot_rows(w.bytes[{{ 4 + j }}], high[{{ j }}]);
    #endfor
    #if KIND.group == 16
    let total = sum + (first + vec4f(dots) * w.scales[1]) * sides.x;
    return total{{ " - w.offsets[0] * sides.y - w.offsets[1] * sides.z" if has_offsets }};
    #else
    return sum + vec4f(dots) * w.scales[0] * sides.x{{ " - w.offsets[0] * sides.w" if has_offsets }};
    #endif
}

// Loads a unit's two halves of codes (planes 0 and 1), or its sides (plane 2).
fn load_plane(item: u32, unit: u32, plane: u32) -> vec4u {
    return x[input_row(item) * (X_WIDTH / 4u) + plane * (X_WIDTH / 32u) + input_column(item) / 32u + unit];
}

fn with_total(words: vec4u) -> vec4f {
    let sides = bitcast<vec3f>(words.xyz);
    return vec4f(sides, sides.y + sides.z);
}
