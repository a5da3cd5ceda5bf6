"""Experts in host memory: the CPU multiplies a few tokens by them, and a prompt streams them to the GPU."""
