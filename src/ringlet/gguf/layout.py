"""The binary layout of a GGUF file. Everything is little-endian.

file    = "GGUF", u32 version, u64 tensor count, u64 pair count, pairs, records, padding, data
pair    = string key, u32 value type, value
string  = u64 length, UTF-8 bytes
array   = u32 element type, u64 count, elements
record  = string name, u32 rank, u64 extents (fastest first), u32 weight type, u64 offset into the data
"""

import numpy as np

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_RANK = 4

STRING, ARRAY = 8, 9
SCALARS: dict[int, np.dtype[np.generic]] = {
    0: np.dtype("u1"),
    1: np.dtype("i1"),
    2: np.dtype("<u2"),
    3: np.dtype("<i2"),
    4: np.dtype("<u4"),
    5: np.dtype("<i4"),
    6: np.dtype("<f4"),
    7: np.dtype("?"),
    10: np.dtype("<u8"),
    11: np.dtype("<i8"),
    12: np.dtype("<f8"),
}


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment
