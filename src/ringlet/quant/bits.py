"""Packs small integers into bytes and unpacks them, along the last axis."""

from ringlet.quant.arrays import Array, astype, bitcast, contiguous, flatten, namespace, unflatten

POWERS = (81, 27, 9, 3, 1)


def unpack(packed: Array, bits: int, run: int = 1) -> Array:
    """Unpack `bits`-bit values. Each `run` bytes hold `run` values in their low bits, the next above them."""
    if bits == 8:
        return packed
    if (bits, run) == (2, 1):  # Spreading a byte over a word is several times faster than interleaving.
        words = contiguous(astype(packed, "int32"))
        words |= words << 12
        return bitcast((words | words << 6) & 0x03030303, "uint8")
    runs = unflatten(contiguous(packed), -1, run)  # Strided bytes shift at half the speed.
    fields = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return flatten(namespace(packed).stack(fields, -2), 3)


def pack(values: Array, bits: int, run: int = 1) -> Array:
    """Invert `unpack`."""
    runs = unflatten(values, -1, 8 // bits, run)
    packed = runs[..., 0, :]
    for place in range(1, 8 // bits):
        packed = packed | (runs[..., place, :] << place * bits)
    return flatten(packed)


def field_widths(bits: int) -> list[int]:
    """Split a code's bits into fields of 8, 4, 2 and 1, the lowest first."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def unpack_trits(packed: Array) -> list[Array]:
    """Read each byte as a fraction of 256, and return its first five digits in base 3."""
    shifted = [packed * power for power in reversed(POWERS)]  # Bytes wrap, which drops the earlier digits.
    return [astype(rest > 85, "uint8") + (rest > 170) for rest in shifted]


def pack_trits(digits: list[Array]) -> Array:
    """Invert `unpack_trits`. Missing digits count as zero."""
    number = sum(digit * power for digit, power in zip(digits, POWERS, strict=False))
    return astype((astype(number, "int32") * 256 + 242) // 243, "uint8")
