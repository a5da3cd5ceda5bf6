// A team is an aligned run of threads, a power of two of them. These macros define functions that all
// threads of a workgroup must call together. They shuffle within a subgroup, whatever its size, and go
// through workgroup memory beyond it.

// Defines `name(own)`, which gives every thread its team's sum, max or min.
#macro reduction(name, operation, element, size)
#set combine = "(%s + %s)" if operation == "sum" else operation ~ "(%s, %s)"
#if size > 1
var<workgroup> {{ name }}_parts: array<{{ element }}, {{ THREADS // 4 if SUBGROUPS else THREADS }}>;
#endif
fn {{ name }}(own: {{ element }}) -> {{ element }} {
    var value = own;
    #if size > 1
    #if SUBGROUPS
    let run = subgroup_size;
    #for step in powers_under([size, 128] | min)
    if {{ step }}u < run { value = {{ combine % ("value", "subgroupShuffleXor(value, %du)" % step) }}; }
    #endfor
    #else
    let run = {{ [size, 8 if size <= 128 else 16] | min }}u;
    workgroupBarrier();
    {{ name }}_parts[lane] = value;
    workgroupBarrier();
    let mine = lane / run * run;
    value = {{ name }}_parts[mine];
    for (var i = 1u; i < run; i++) { value = {{ combine % ("value", name ~ "_parts[mine + i]") }}; }
    #endif
    if {{ size }}u > run {
        workgroupBarrier();
        if lane % run == 0u { {{ name }}_parts[lane / run] = value; }
        workgroupBarrier();
        let runs = {{ size }}u / run;
        let first = lane / {{ size }}u * runs;
        value = {{ name }}_parts[first];
        for (var i = 1u; i < runs; i++) { value = {{ combine % ("value", name ~ "_parts[first + i]") }}; }
    }
    #endif
    return value;
}
#endmacro

// Defines `name(own)`, the orthonormal Hadamard transform on blocks, of which a thread has four elements.
#macro hadamard(name, block)
fn {{ name }}(own: vec4f) -> vec4f {
    var value = own * {{ block ** -0.5 }};
    #if block > 1
    value = value.xxzz + value.yyww * vec4f(1, -1, 1, -1);
    #endif
    #if block > 2
    value = value.xyxy + value.zwzw * vec4f(1, 1, -1, -1);
    #endif
    #for step in powers_under(block // 4 or 1)
    value = exchange(value, {{ step }}u) + select(value, -value, (lane & {{ step }}u) != 0u);
    #endfor
    return value;
}
#endmacro

// Defines `exchange(own, step)`, which `hadamard` needs. It returns the value of thread `lane ^ step`.
#macro exchange()
var<workgroup> exchanged: array<vec4f, {{ THREADS }}>;
fn exchange(own: vec4f, step: u32) -> vec4f {
    #if SUBGROUPS
    if step < subgroup_size { return subgroupShuffleXor(own, step); }
    #endif
    workgroupBarrier();
    exchanged[lane] = own;
    workgroupBarrier();
    return exchanged[lane ^ step];
}
#endmacro

// Defines `sum_before(own)`, the sum over the workgroup's earlier threads.
#macro prefix_sum(element)
var<workgroup> summands: array<{{ element }}, {{ THREADS }}>;
fn sum_before(own: {{ element }}) -> {{ element }} {
    workgroupBarrier();
    summands[lane] = own;
    workgroupBarrier();
    var total = {{ element }}();
    for (var i = 0u; i < lane; i++) { total += summands[i]; }
    return total;
}
#endmacro
