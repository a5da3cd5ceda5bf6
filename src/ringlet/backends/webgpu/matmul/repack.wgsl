// Turns rows of a file's blocks into the quads of `layout.py`. A thread makes one word of a quad.
// The readers are generated from the type's planes, as `quant/layout.py` describes them.

fn byte_at(row: u32, offset: u32) -> u32 {
    if row >= params.rows || offset >= ROW_BYTES { return 0u; }
    let at = row * ROW_BYTES + offset;
    return (blocks[at / 4u] >> (at % 4u * 8u)) & 255u;
}

// Defines `read_<plane>(row, i)`, which returns a row's value `i`, or 0 past its end.
#for name, plane in KIND.layout.items()
#set count = COUNTS[loop.index0]
fn read_{{ name }}(row: u32, i: u32) -> u32 {
    let block = i / {{ count }}u * {{ KIND.block_bytes }}u;
    let j = i % {{ count }}u;
    if block >= ROW_BYTES { return 0u; }
    var value = 0u;
    #for field in plane.fields
    {
        #if field.positions is defined
        var positions = array({{ field.positions | join("u, ") }}u);
        let first = block + positions[j] / 8u;
        let bits = (byte_at(row, first) | (byte_at(row, first + 1u) << 8u)) >> (positions[j] % 8u);
        #elif field.runs is defined
        #set a, b, c = field.runs
        let start = select(select({{ a + b }}u, {{ a }}u, j < {{ 5 * (a + b) }}u), 0u, j < {{ 5 * a }}u);
        let run = select(select({{ c }}u, {{ b }}u, j < {{ 5 * (a + b) }}u), {{ a }}u, j < {{ 5 * a }}u);
        var rest = byte_at(row, block + start + (j - 5u * start) % run);
        for (var digit = 0u; digit < (j - 5u * start) / run; digit++) { rest *= 3u; }
        let bits = (rest % 256u * 3u) >> 8u;
        #else
        let place = j / {{ field.run }}u * {{ field.bits }}u;
        let bits = byte_at(row, block + {{ field.start }}u + place / 8u * {{ field.run }}u + j % {{ field.run }}u) >> (place % 8u);
        #endif
        value |= (bits % {{ 2 ** field.bits }}u) << {{ plane.fields[:loop.index0] | sum("bits") }}u;
    }
    #endfor
    #if name == "signs" and plane.bits == 7
    value |= (countOneBits(value) % 2u) << 7u;
    #endif
    return (value + {{ plane.plus % 65536 }}u) % {{ 65536 if plane.bits > 8 else 256 }}u;
}
#endfor

#for name, section in SECTIONS
fn make_{{ name }}(first_row: u32, i: u32) -> u32 {
    var word = 0u;
    #if name.startswith(("codes", "signs"))
    let row = first_row + i % 4u;
    // This is the word's place among those of its row.
    let nth = i / 4u % UNITS * {{ section.size // 4 // UNITS }}u + i / 4u / UNITS;
    for (var b = 0u; b < 4u; b++) {
        var byte = 0u;
        #if KIND.dtype
        byte = byte_at(row, i / 4u * 4u + b);
        #elif KIND.grid
        byte = read_{{ name }}(row, 4u * nth + b) % 256u;
        #elif KIND.coding.name == "TRITS"
        for (var digit = 0u; digit < 5u; digit++) { byte = 3u * byte + read_codes(row, i / 4u * 20u + 4u * digit + b); }
        byte = (byte * 256u + 242u) / 243u;
        #else
        #set bits = section.bits
        for (var place = 0u; place < {{ 8 // bits }}u; place++) {
            let code = read_codes(row, 4u * (nth * {{ 8 // bits }}u + place) + b);
            byte |= ((code >> {{ KIND.bits // (2 * bits) * 2 * bits }}u) % {{ 2 ** bits }}u) << (place * {{ bits }}u);
        }
        #endif
        word |= byte << (8u * b);
    }
    #else
    for (var place = 0u; place < {{ 32 // section.bits }}u; place++) {
        let nth = i * {{ 32 // section.bits }}u + place;
        let value = read_{{ name | replace("high_", "") }}(first_row + nth % 4u, nth / 4u){{ " >> 8u" if name == "high_codes" }};
        word |= value << (place * {{ section.bits }}u);
    }
    #endif
    return word;
}
#endfor

fn main() {
    let i = group.x * THREADS + lane;
    #for name, section in SECTIONS
    if i - {{ section.start }}u < {{ section.size }}u {
        quads[(params.first_quad + group.y) * QUAD_WORDS + i] = make_{{ name }}(4u * group.y, i - {{ section.start }}u);
    }
    #endfor
}
