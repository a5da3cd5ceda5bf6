"""What all Triton kernels share: launches, intrinsics, the step's table, operands and the epilogue."""

import threading

from ringlet.backends.common.lowering import Lowerings

lowers = Lowerings("ringlet.backends.triton", without=("compile_workers", "interpreter", "library"))
MAX_SYSTEM = 64  # The rows of the largest triangular system, which one program solves.
capture_lock = threading.Lock()  # A graph's capture forbids any thread to wait for the whole device.
