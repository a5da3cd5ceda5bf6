"""FlashAttention over the paged KV cache, which may be quantized."""
