"""Compiles a kernel to machine code, with Numba. A start with all kernels cached imports none of this."""
