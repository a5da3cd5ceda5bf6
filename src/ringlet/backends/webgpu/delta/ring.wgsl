// The causal convolution of one channel, and the ring that keeps its latest TAPS inputs between steps.
var<private> window: array<f32, TAPS>;

// Returns the input at a place, which is counted from TAPS tokens before the step's first.
fn input_at(span: Span, channel: u32, place: u32) -> f32 {
    if place >= TAPS { return load_x(span.row + place - TAPS, channel); }
    let kept = rings[(span.read_slot * TAPS + (span.past + place) % TAPS) * CHANNELS + channel];
    return select(kept, 0.0, span.past + place < TAPS);
}

// Fills the window with the inputs before a token of the step.
fn open_window(span: Span, channel: u32, token: u32) {
    #for tap in range(TAPS)
    window[{{ tap }}] = input_at(span, channel, token + {{ tap }}u);
    #endfor
}

// Slides the window on to the input in `row`, and returns its convolution.
fn convolve(row: u32, channel: u32) -> f32 {
    var sum = {{ "0.0" if CONV_BIAS is none else "constant(CONV_BIAS, channel)" }};
    #for tap in range(TAPS)
    window[{{ tap }}] = {{ "load_x(row, channel)" if loop.last else "window[%d]" % (tap + 1) }};
    sum += window[{{ tap }}] * constant(CONV_WEIGHTS, {{ tap }}u * CHANNELS + channel);
    #endfor
    return {{ "sum * sigmoid1(sum)" if SILU else "sum" }};
}

// Keeps a window that ends at the step's last token. One token changes only the oldest entry of a ring,
// which no convolution uses, so threads that share a channel may all do this while others still read.
fn keep_window(span: Span, channel: u32) {
    #for tap in range(TAPS)
    rings[(span.write_slot * TAPS + (span.past + span.count + {{ tap }}u) % TAPS) * CHANNELS + channel] = window[{{ tap }}];
    #endfor
}
