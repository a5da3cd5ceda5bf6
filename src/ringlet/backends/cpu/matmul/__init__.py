"""The matmul by packed weights: their resident layout, its decoders, and the kernels."""
