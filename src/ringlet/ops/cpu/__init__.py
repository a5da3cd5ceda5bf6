"""What every `cpu.py` stands on: tiles of vectors for Numba, a kernel's launch, and the threads. Private."""
