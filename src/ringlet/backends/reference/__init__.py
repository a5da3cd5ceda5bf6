"""The oracle: every op in plain PyTorch and fp32, against which all kernels are checked."""
