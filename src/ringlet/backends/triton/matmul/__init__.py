"""The matmul by packed weights: their resident layout, its decoders, and a kernel for each size of batch."""
