"""Ringlet runs quantized language models (GGUF files) on fused GPU kernels."""
