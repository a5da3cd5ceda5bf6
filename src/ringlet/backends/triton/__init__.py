"""The back end for NVIDIA and AMD GPUs: Triton kernels over PyTorch's memory, replayed as CUDA graphs."""
