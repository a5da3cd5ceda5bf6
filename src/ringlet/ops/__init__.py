"""The operations of a step, each with a PyTorch reference and Triton kernels. Private."""
