"""What all CPU kernels share: tiles of SIMD vectors for Numba, launches, the epilogue, and the threads."""

from ringlet.backends.common.lowering import Lowerings

lowers = Lowerings("ringlet.backends.cpu", without=("compiler", "library"))  # These import Numba and PyTorch.
