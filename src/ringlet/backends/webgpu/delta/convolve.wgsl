// The causal convolution. A thread takes one channel over CHUNK tokens of a sequence. Only that of the first
// chunk touches the ring of the latest inputs, so it also writes it.
#include "core/arithmetic.wgsl"
#include "core/batch.wgsl"
#include "delta/ring.wgsl"

fn main() {
    let channel = group.x * THREADS + lane;
    let span = span_of(group.z);
    let first = group.y * CHUNK;
    if channel >= CHANNELS || first >= span.count { return; }
    open_window(span, channel, first);
    for (var row = span.row + first; row < span.row + min(first + CHUNK, span.count); row++) {
        store_out(row, channel, convolve(row, channel));
    }
    if first > 0u { return; }
    open_window(span, channel, span.count);
    keep_window(span, channel);
}
