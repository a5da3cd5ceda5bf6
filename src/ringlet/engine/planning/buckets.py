"""Rounds the shapes of steps up, so that few programs are ever compiled."""

from ringlet.backends.base import Bucket

MIN_PREFILL = 16  # the narrowest tile of a matrix core
PREFILL_STEP = 256
MIN_HEAD_ROWS = 32


def round_up(count: int) -> int:
    """Round up to a power of two. Zero stays zero."""
    return count and 1 << (count - 1).bit_length()


def bucket_for(decodes: int, prefill_tokens: int) -> Bucket:
    """Round a step's shape up. Long prefills round more finely, because cuBLAS multiplies padding too."""
    rounded = min(round_up(prefill_tokens), -(-prefill_tokens // PREFILL_STEP) * PREFILL_STEP)
    return Bucket(round_up(decodes), prefill_tokens and max(rounded, MIN_PREFILL))


def tile_bucket(tokens: int) -> int:
    """Round a tile's tokens up, to a multiple of 16 and to one of four sizes between powers of two."""
    step = max(1 << max(tokens.bit_length() - 3, 0), 16)
    return -(-tokens // step) * step


def powers_up_to(count: int) -> list[int]:
    return [1 << power for power in range(round_up(count).bit_length())]


def common_buckets(slots: int, prefill_tokens: int) -> list[Bucket]:
    """Return the buckets of a lone request, and a few that are large enough for any step of several.

    So a lone request's result never depends on what has been compiled.
    """
    alone = {Bucket(1, 0), *(bucket_for(0, tokens) for tokens in range(1, prefill_tokens + 1))}
    sizes = (0, prefill_tokens >> 4, prefill_tokens >> 2, prefill_tokens) if slots > 1 else ()
    return sorted(alone | {bucket_for(slots, tokens) for tokens in sizes}, reverse=True)


def max_head_rows(slots: int) -> int:
    return max(round_up(slots), MIN_HEAD_ROWS)
