// Reads and writes the planes of the KV cache, which `backends/common/kv_cache.py` lays out.
// A *vector* is one head's key or value for one token, and a *run* is four of its elements.

// Defines `load_<name>(vector, run)` over the planes `<name>0`, `<name>1` and `<name>2`.
#macro reader(name, kind, dim)
fn load_{{ name }}(vector: u32, run: u32) -> vec4f {
    let at = vector * {{ dim // 4 }}u + run;
    #if kind.name == "f32"
    return {{ name }}0[at];
    #elif kind.name == "f16"
    let words = {{ name }}0[at];
    return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
    #elif kind.name == "bf16"
    return bitcast<vec4f>(({{ name }}0[at].xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xffff0000u));
    #else
    #if kind.bits == 8
    var codes = {{ name }}0[at];
    #else
    var codes = ({{ name }}0[at / 2u] >> (at % 2u * 4u)) & 0x0f0f0f0fu;
    #endif
    #if kind.bits == 5
    codes |= (({{ name }}2[at / 8u] >> (at % 8u)) & 0x01010101u) << 4u;
    #endif
    #if kind.has_min
    let sides = unpack2x16float({{ name }}1[at / 8u]);
    return vec4f(unpack4xU8(codes)) * sides.x + sides.y;
    #else
    let scale = unpack2x16float({{ name }}1[at / 16u] >> (at / 8u % 2u * 16u)).x;
    return (vec4f(unpack4xU8(codes)) - {{ kind.zero }}.0) * scale;
    #endif
    #endif
}
#endmacro

// Defines `store_<name>(vector, value)`, for a workgroup whose thread `i` has run `i`.
#macro writer(name, kind, dim)
fn store_{{ name }}(vector: u32, value: vec4f) {
    let at = vector * {{ dim // 4 }}u + lane;
    #if kind.bits
    let extremes = block_max(vec2f(largest(value), largest(-value)));
    let most = extremes.x;
    let least = -extremes.y;
    #if kind.has_min
    let scale = (most - least) / {{ 2 ** kind.bits - 1 }}.0;
    #elif kind.bits == 8
    let scale = max(most, -least) / 127.0;
    #else
    let scale = select(least, most, most > -least) / -{{ kind.zero }}.0;
    #endif
    let steps = (value{{ " - least" if kind.has_min }}) / select(scale, 1.0, scale == 0.0);
    let codes = pack4xU8(vec4u(clamp(steps + {{ kind.zero + 0.5 }}, vec4f(), vec4f({{ 2 ** kind.bits - 1 }}))));
    #endif
    #if kind.bits in (4, 5)
    workgroupBarrier();
    shared_codes[lane] = codes;
    workgroupBarrier();
    #endif
    if lane >= {{ dim // 4 }}u { return; }
    #if kind.name == "f32"
    {{ name }}0[at] = value;
    #elif kind.name == "f16"
    {{ name }}0[at] = vec2u(pack2x16float(value.xy), pack2x16float(value.zw));
    #elif kind.name == "bf16"
    let bits = bitcast<vec4u>(value);
    let rounded = (bits + 0x7fffu + ((bits >> vec4u(16)) & vec4u(1))) >> vec4u(16);
    {{ name }}0[at] = rounded.xz | (rounded.yw << vec2u(16));
    #else
    #if kind.bits == 8
    {{ name }}0[at] = codes;
    #else
    if lane % 2u == 0u { {{ name }}0[at / 2u] = (codes & 0x0f0f0f0fu) | ((shared_codes[lane + 1u] & 0x0f0f0f0fu) << 4u); }
    #endif
    if lane % 8u != 0u { return; }
    #if kind.bits == 5
    var fifths = 0u;
    for (var i = 0u; i < 8u; i++) { fifths |= ((shared_codes[lane + i] >> 4u) & 0x01010101u) << i; }
    {{ name }}2[at / 8u] = fifths;
    #endif
    #if kind.has_min
    atomicStore(&{{ name }}1[at / 8u], pack2x16float(vec2f(scale, least)));
    #else
    // Another thread, perhaps of another workgroup, writes the other half of this word.
    let shift = at / 8u % 2u * 16u;
    atomicAnd(&{{ name }}1[at / 16u], ~(0xffffu << shift));
    atomicOr(&{{ name }}1[at / 16u], pack2x16float(vec2f(scale, 0)) << shift);
    #endif
    #endif
}
#endmacro

#macro vector_of(slot, head)
({{ slot }} / PAGE * KV_HEADS + {{ head }}) * PAGE + {{ slot }} % PAGE
{%- endmacro %}
