// The epilogue of a row-wise kernel, in which a thread has four adjacent columns.
//
// A row of an int8 operand is three planes, each with four words for every unit of 32 columns: the codes of
// the first 16 columns, those of the last 16, and the *sides*. The sides are the scale and, times that,
// the sum of all codes and of each half's.
#import "core/teams.wgsl" as teams with context
{{ teams.exchange() }}
{{ teams.reduction("unit_max", "max", "f32", 8) }}
{{ teams.reduction("unit_sums", "sum", "vec2f", 8) }}

#for end in ENDS
#set out = "out%d" % loop.index0
#set signs = "constants[SIGNS%d + min(column, WIDTH - 1u) / 4u]" % loop.index0 if end.signed else "1.0"
{{ teams.hadamard("rotate_" ~ out, end.block) }}

fn finish_{{ out }}(row: u32, column: u32, given: vec4f) {
    #if end.inverse
    let value = rotate_{{ out }}(given) * {{ signs }};
    #else
    let value = rotate_{{ out }}(given * {{ signs }});
    #endif
    #if end.in_int8
    let sizes = max(abs(value.xy), abs(value.zw));
    let scale = max(unit_max(max(sizes.x, sizes.y)), 1e-30) / 127.0;
    let codes = round(value / scale);
    let half = column / 16u % 2u;
    let sums = unit_sums(dot(codes, vec4f(1)) * vec2f(f32(1u - half), f32(half)));
    if column >= WIDTH { return; }
    let at = row * WIDTH + column / 32u * 4u;
    {{ out }}[at + half * (WIDTH / 8u) + column / 4u % 4u] = pack4xI8(vec4i(codes));
    let sides = vec4f(1.0, sums.x + sums.y, sums) * scale;
    if half == 0u { {{ out }}[at + WIDTH / 4u + column / 4u % 4u] = bitcast<u32>(sides[column / 4u % 4u]); }
    #else
    store_{{ out }}(row, column, value);
    #endif
}
#endfor
