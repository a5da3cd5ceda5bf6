// The decoder of one weight type, generated from its entry in the table. `layout.py` describes the planes.
// Each component of a vec4 belongs to one row of a quad. `j` numbers the eight runs of four columns in a unit.
#set at = dict(SECTIONS)
#set coding = KIND.coding.name
const ONES = vec4u(0x01010101u);

// Tells whether this shard has a quad of the matrix, and returns its first word there, or another quad's.
#if SHARDED
fn has_quad(quad: u32) -> bool { return quad - params.first_quad < params.quads; }
fn start_of(quad: u32) -> u32 { return min(quad - params.first_quad, params.quads - 1u) * QUAD_WORDS; }
#else
fn has_quad(quad: u32) -> bool { return true; }
fn start_of(quad: u32) -> u32 { return quad * QUAD_WORDS; }
#endif

fn unit_word(plane: u32, unit: u32, word: u32) -> vec4u {
    return words4[plane / 4u + {{ "unit * %du + word" % (8 * KIND.block_bytes) if KIND.dtype else "word * UNITS + unit" }}];
}

fn unpack_e4m3(bytes: vec4u) -> vec4f {
    let exponent = (bytes >> vec4u(3)) & vec4u(15);
    let digits = (bytes & vec4u(7)) + 8u * min(exponent, vec4u(1));
    return vec4f(digits) * bitcast<vec4f>((max(exponent, vec4u(1)) + 117u) << vec4u(23));
}

#if KIND.dtype
// Returns four columns, each as a vec4 over the rows.
fn values(start: u32, unit: u32, j: u32) -> mat4x4f {
    #if KIND.block_bytes == 4
    return mat4x4f(
        #for i in range(4)
        bitcast<vec4f>(unit_word(start, unit, 4u * j + {{ i }}u)),
        #endfor
    );
    #elif KIND.block_bytes == 2
    let a = unit_word(start, unit, 2u * j);
    let b = unit_word(start, unit, 2u * j + 1u);
    #if KIND.dtype == "bfloat16"
    let high = vec4u(0xffff0000u);
    return mat4x4f(
        bitcast<vec4f>(a << vec4u(16)), bitcast<vec4f>(a & high),
        bitcast<vec4f>(b << vec4u(16)), bitcast<vec4f>(b & high),
    );
    #else
    return transpose(mat4x4f(
        #for row in "xyzw"
        vec4f(unpack2x16float(a.{{ row }}), unpack2x16float(b.{{ row }})),
        #endfor
    ));
    #endif
    #else
    let word = unit_word(start, unit, j);
    return mat4x4f(
        #for i in range(4)
        unpack_e4m3(word >> vec4u({{ 8 * i }})) * select(vec4f(1), vec4f(-1), (word & vec4u({{ 128 * 256 ** i }}u)) != vec4u()),
        #endfor
    );
    #endif
}
#else

// Returns value `i` of a plane whose values have 1, 2, 4 or 8 bits.
fn small_value(plane: u32, bits: u32, i: u32) -> vec4u {
    let word = words[plane + i * bits / 8u] >> (i * bits % 8u * 4u);
    return (vec4u(word) >> (vec4u(0, 1, 2, 3) * bits)) & vec4u((1u << bits) - 1u);
}

fn block_scale(plane: u32, i: u32) -> vec4f {
    #if KIND.scale_format.name == "FP16"
    let halves = words2[plane / 2u + i];
    return vec4f(unpack2x16float(halves.x), unpack2x16float(halves.y));
    #elif KIND.scale_format.name == "E8M0"
    let bytes = small_value(plane, 8u, i);
    return bitcast<vec4f>(select((bytes - 1u) << vec4u(23), vec4u(1u << 21u) << bytes, bytes < vec4u(2)));
    #else
    let bytes = small_value(plane, 8u, i);
    return select(unpack_e4m3(bytes) / 2.0, vec4f(), bytes == vec4u(0x7f));
    #endif
}

// Multiplies out the two levels of the scale, or of the min, of a run of 16 columns.
#for name in ["scales", "mins"] if name in at
fn run_{{ name }}(start: u32, run: u32) -> vec4f {
    var factor = block_scale(start + {{ at[name].start }}u, run / {{ KIND.scale_span // 16 }}u);
    #if KIND.group_bits
    let plane = start + {{ at["group_" ~ name].start }}u;
    #if KIND.group_bits == 8
    let integers = vec4f(unpack4xI8(words[plane + run / {{ KIND.group // 16 }}u]));
    #else
    let integers = vec4f(small_value(plane, 4u, run / {{ KIND.group // 16 }}u));
    #endif
    factor *= {{ "(2.0 * integers + 1.0) * %r" % KIND.grid_factor if KIND.grid else "integers" }};
    #endif
    return factor;
}
#endfor

// Returns a byte for each of four columns. A weight is `scale * (signed byte - ZERO) - min`.
#set zero = 0 if KIND.levels or KIND.bits == 8 else KIND.zero
const ZERO = {{ 0 if CENTERED else zero }}.0;
fn codes(start: u32, unit: u32, j: u32) -> vec4u {
    #if coding == "GRID"
    #set runs = KIND.grid.span // 4
    let entry = j / {{ runs }}u;
    var index = (unit_word(start, unit, entry / 4u) >> vec4u(entry % 4u * 8u)) & vec4u(255);
    #if "high_codes" in at
    let high = small_value(start + {{ at.high_codes.start }}u, {{ at.high_codes.bits }}u, unit * {{ 8 // runs }}u + entry);
    index |= high << vec4u(8);
    #endif
    index = index * {{ runs }}u + j % {{ runs }}u;
    var bytes = vec4u(codebook[index.x], codebook[index.y], codebook[index.z], codebook[index.w]);
    #if "signs" in at
    let signs = (unit_word(start + {{ at.signs.start }}u, unit, 0u) >> vec4u(4u * j)) & vec4u(15);
    let negated = (signs * 0x00204081u) & ONES;  // No level is zero, so negation carries nothing.
    bytes = (bytes ^ (negated * 255u)) + negated;
    #endif
    #elif coding == "TRITS"
    let run = unit * 8u + j;
    let word = words4[start / 4u + run / 5u];
    let power = select((0x1b090301u >> (run % 5u % 4u * 8u)) & 255u, 81u, run % 5u == 4u);
    let alternate = vec4u(0x00ff00ffu);
    let even = (((word & alternate) * power) & alternate) * 3u;
    let odd = ((((word >> vec4u(8)) & alternate) * power) & alternate) * 3u;
    var bytes = ((even >> vec4u(8)) & alternate) | (odd & ~alternate);
    #else
    var bytes = vec4u();
    #for bits in [8, 4, 2, 1] if "codes%d" % bits in at
    let word{{ bits }} = unit_word(start + {{ at["codes%d" % bits].start }}u, unit, j / {{ 8 // bits }}u);
    bytes |= ((word{{ bits }} >> vec4u(j % {{ 8 // bits }}u * {{ bits }}u)) & (ONES * {{ 2 ** bits - 1 }}u)) << vec4u({{ KIND.bits // (2 * bits) * 2 * bits }});
    #endfor
    #if IS_FP4
    // The magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
    let large = (bytes >> vec4u(2)) & ONES;
    let extra = bytes & (large * 3u);
    let magnitudes = (bytes & (ONES * 7u)) + extra + (extra & (extra << vec4u(1)));
    let negated = (bytes >> vec4u(3)) & ONES;
    bytes = ((magnitudes ^ (negated * 127u)) + negated) ^ (negated * 128u);
    #elif coding == "LEVELS"
    let pairs = bytes | (bytes >> vec4u(4));
    #for row in "xyzw"
    bytes.{{ row }} = codebook[pairs.{{ row }} & 255u] | (codebook[(pairs.{{ row }} >> 16u) & 255u] << 16u);
    #endfor
    #elif KIND.bits == 8
    bytes ^= ONES * 128u;
    #endif
    #endif
    bytes *= {{ KIND.step }}u;
    #if CENTERED and zero
    bytes = (bytes + ONES * {{ 128 - zero }}u) ^ (ONES * 128u);
    #endif
    return bytes;
}

// Returns the integers of four columns, each as a vec4 over the rows.
fn integers(start: u32, unit: u32, j: u32) -> mat4x4f {
    let bytes = bitcast<vec4i>(codes(start, unit, j));
    return mat4x4f(
        #for i in range(4)
        vec4f(extractBits(bytes, {{ 8 * i }}u, 8u)),
        #endfor
    );
}

// Returns what to subtract from `scale * byte` in a run of 16 columns.
fn run_offsets(start: u32, run: u32) -> vec4f {
    return {{ "run_mins(start, run)" if KIND.has_min else "run_scales(start, run) * ZERO" }};
}

// Returns four columns, each as a vec4 over the rows.
fn values(start: u32, unit: u32, j: u32) -> mat4x4f {
    let bytes = integers(start, unit, j);
    let scales = run_scales(start, 2u * unit + j / 4u);
    let offsets = run_offsets(start, 2u * unit + j / 4u);
    return mat4x4f(
        #for i in range(4)
        bytes[{{ i }}] * scales - offsets,
        #endfor
    );
}
#endif
