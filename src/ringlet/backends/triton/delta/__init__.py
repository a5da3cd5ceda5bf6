"""The causal convolution and the gated delta rule."""
