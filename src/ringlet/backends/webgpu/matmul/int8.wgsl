// The product of a quad's unit with a unit of an int8 operand, which `epilogue.wgsl` lays out.

struct Unit { bytes: array<vec4u, 8>, scales: array<vec4f, 2>, offsets: array<vec4f, 2> }

// Adds the scaled dot products of the runs from `first` to `stop`.
#macro scaled_dots(first, stop, scales)
    dots = vec4i();
    #for j in range(first, stop)
    dots += dot_rows(w.bytes[{{ j }}], {{ "low" if j < 4 else "high" }}[{{ j % 4 }}]);
    #endfor
    total += vec4f(dots) * {{ scales }} * sides.x;
#endmacro

fn dot_rows(rows: vec4u, column: u32) -> vec4i {
    return vec4i(
        #for row in "xyzw"
        dot4I8Packed(rows.{{ row }}, column),
        #endfor
    );
}

fn add_product(sum: vec4f, w: Unit, low: vec4u, high: vec4u, sides: vec4f) -> vec4f {
    #set has_offsets = KIND.has_min or not (CENTERED or KIND.levels or KIND.bits == 8)
    var total = sum;
    var dots: vec4i;
    #if KIND.group == 16
{{ scaled_dots(0, 4, "w.scales[0]") }}
{{ scaled_dots(4, 8, "w.scales[1]") }}
    return total{{ " - w.offsets[0] * sides.z - w.offsets[1] * sides.w" if has_offsets }};
    #else
{{ scaled_dots(0, 8, "w.scales[0]") }}
    return total{{ " - w.offsets[0] * sides.y" if has_offsets }};
    #endif
}

// Loads a unit's two halves of codes (planes 0 and 1), or its sides (plane 2).
fn load_plane(item: u32, unit: u32, plane: u32) -> vec4u {
    return x[input_row(item) * (X_WIDTH / 4u) + plane * (X_WIDTH / 32u) + input_column(item) / 32u + unit];
}
