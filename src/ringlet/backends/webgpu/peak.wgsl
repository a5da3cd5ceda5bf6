// Runs 16 chains of multiply-adds, or of int8 dot products, to measure the device's peak.

fn main() {
    #for i in range(16)
    var sum{{ i }} = {{ "i32" if INT8 else "f32" }}(lane + {{ i }}u);
    #endfor
    for (var turn = 0u; turn < TURNS; turn++) {
        #for i in range(16)
        sum{{ i }} += {{ "dot4I8Packed(u32(sum%d), lane)" % ((i + 8) % 16) if INT8 else "sum%d * 1e-3" % ((i + 8) % 16) }};
        #endfor
    }
    out[group.x * THREADS + lane] = f32(sum{{ range(16) | join(" + sum") }});
}
