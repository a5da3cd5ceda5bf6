"""A decoder for each order of `orders.py`. It loads a unit, and turns each run into four words of unsigned
bytes. `row` and `unit` broadcast to two axes, and a run adds a third for its lanes."""

import triton
import triton.language as tl

from ringlet.backends.triton.core.intrinsics import has_ptx, load_weight, look_up, pick_bytes, rotate_left


@triton.constexpr_function
def word_of(number: int, index: int = 0) -> int:
    """Return 32-bit word `index` of `number`, as a signed integer."""
    return ((number >> 32 * index) + 2**31) % 2**32 - 2**31


@triton.jit
def _row_by_row(x: tl.tensor) -> tl.tensor:
    """Flatten `[units, rows]`, so that a load gives each thread one unit of every row.

    With both axes, the release of Triton would decide along which of them the threads lie.
    """
    return tl.reshape(tl.trans(x), [x.numel])


@triton.jit
def load_word(pointer: tl.tensor, BY_ASSEMBLY: tl.constexpr) -> tl.tensor:
    if BY_ASSEMBLY and has_ptx():
        words = load_weight(_row_by_row(pointer), True)
        return tl.trans(tl.reshape(words, [pointer.shape[1], pointer.shape[0]]))
    else:
        return tl.load(pointer).to(tl.int32)


@triton.jit
def _load_part(Codes: tl.tensor, at: tl.tensor, ONCE: tl.constexpr, POLICY: tl.constexpr) -> tl.tensor:
    """Load the parts of four words with the indices `at`."""
    if ONCE:
        words = tl.load(Codes + (_row_by_row(at)[:, None] * 4 + tl.arange(0, 4)), eviction_policy=POLICY)
        return tl.permute(tl.reshape(words, [at.shape[1], at.shape[0], 4]), [1, 0, 2])
    else:
        return tl.load(Codes + (at[:, :, None] * 4 + tl.arange(0, 4)))


@triton.jit
def load_whole_parts(
    w: tl.tuple, row: tl.tensor, unit: tl.tensor, BITS: tl.constexpr, ONCE: tl.constexpr
) -> tl.tuple:
    """Load a unit's parts. Weights that are read `ONCE` leave the caches first, which spares the rest."""
    start = row.to(tl.int64) * (w.ROW_WORDS // 4)
    parts: tl.tuple = ()
    for part in tl.static_range(BITS // 2):
        parts += (_load_part(w.codes + part * w.UNITS * 4, start + unit, ONCE, "evict_first"),)
    if BITS % 2:  # Take this unit's half of a part that two units share, with run `r` at bit `r + 1`.
        shared = _load_part(w.codes, start + BITS // 2 * w.UNITS + unit // 2, ONCE, "")
        parts += (rotate_left(shared, tl.where(unit[:, :, None] % 2 == 0, 1, 29)),)
    return parts


@triton.jit
def load_words(
    w: tl.tuple, row: tl.tensor, unit: tl.tensor, WORDS: tl.constexpr, REST: tl.constexpr,
    BY_ASSEMBLY: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Load a unit's whole words, then one more whose low bits are the unit's `REST` remaining bits."""
    start = w.codes + row.to(tl.int64) * w.ROW_WORDS
    words: tl.tuple = ()
    for word in tl.static_range(WORDS):
        words += (load_word(start + word * w.UNITS + unit, BY_ASSEMBLY),)
    if REST:
        words += (load_word(start + WORDS * w.UNITS + unit * REST // 32, BY_ASSEMBLY) >> unit * REST % 32,)
    return words


@triton.constexpr_function
def place_of(bits: int, run: int) -> int:
    """Return how many bits to the left a run's codes sit, because they are masked without a shift."""
    return run * bits % 8 if bits in (1, 2, 4) else 0


@triton.jit
def linear_run(w: tl.tuple, parts: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    if w.BITS == 1:  # A bit stands for 0 or 2.
        return parts[0] & (0x02020202 << RUN)
    elif w.BITS == 3:
        return parts[0] >> RUN * 2 & 0x03030303 | (parts[1] >> RUN + 1 & 0x01010101) << 2
    elif w.BITS == 5:
        return parts[RUN // 2] >> RUN % 2 * 4 & 0x0F0F0F0F | (parts[2] >> RUN + 1 & 0x01010101) << 4
    elif w.BITS == 6:
        return parts[RUN // 2] >> RUN % 2 * 4 & 0x0F0F0F0F | (parts[2] >> RUN * 2 & 0x03030303) << 4
    else:
        return parts[RUN * w.BITS // 8] & word_of((2**w.BITS - 1) * 2 ** place_of(w.BITS, RUN) * 0x01010101)


@triton.jit
def _levels_of(w: tl.tuple, selector: tl.tensor) -> tl.tensor:
    """Look up the levels of four 4-bit codes. `prmt` indexes eight bytes, so sixteen levels take three."""
    if word_of(w.LEVELS, 2) == 0:
        return pick_bytes(word_of(w.LEVELS, 0), word_of(w.LEVELS, 1), selector)
    else:
        early = pick_bytes(word_of(w.LEVELS, 0), word_of(w.LEVELS, 1), selector & 0x7777)
        late = pick_bytes(word_of(w.LEVELS, 2), word_of(w.LEVELS, 3), selector & 0x7777)
        return pick_bytes(early, late, selector >> 1 & 0x4444 | 0x3210)


@triton.jit
def levels_run(w: tl.tuple, parts: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    return _levels_of(w, parts[RUN // 2] >> RUN % 2 * 16)


@triton.jit
def _digits(word: tl.tensor, power: tl.tensor) -> tl.tensor:
    """Extract a base-3 digit from each byte. `byte * power // 256` is the number its earlier digits spell."""
    even, odd = word & 0x00FF00FF, pick_bytes(word, 0, 0x4341)
    before = pick_bytes(even * power, odd * power, 0x7351)
    return pick_bytes(even * (3 * power), odd * (3 * power), 0x7351) - 3 * before


@triton.jit
def trits_run(words: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, 4)[None, None, :]
    if RUN < 3:
        return _digits(words[RUN][:, :, None], 0x1B090301 >> 8 * lane & 0xFF)  # 3 ** lane
    else:
        later = tl.where(lane == 1, words[1][:, :, None], words[2][:, :, None])
        last = words[3][:, :, None] & 0xFF
        last |= last << 12
        fifth = _digits(tl.where(lane == 0, words[0][:, :, None], later), 81)
        return tl.where(lane < 3, fifth, (last | last << 6) & 0x03030303)


@triton.jit
def _entry(w: tl.tuple, words: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    EACH: tl.constexpr = 32 // w.SPAN  # indices in half a unit
    HALF: tl.constexpr = INDEX // EACH
    index = words[HALF * w.HALF_WORDS + (INDEX - HALF * EACH) // 4] >> INDEX % 4 * 8 & 0xFF
    if w.HIGH_BITS:
        index |= (words[2 * w.HALF_WORDS] >> INDEX * w.HIGH_BITS & 2**w.HIGH_BITS - 1) << 8
    return look_up(words[len(words) - 1], index)


@triton.jit
def _octet(w: tl.tuple, words: tl.tuple, OCTET: tl.constexpr) -> tl.tensor:
    if w.SPAN == 8:
        codes = _entry(w, words, OCTET)
    else:
        codes = _entry(w, words, 2 * OCTET) | _entry(w, words, 2 * OCTET + 1) << 16
    if w.SIGN_BIT:
        signs = words[(OCTET // 4 + 1) * w.HALF_WORDS - 1]
        codes |= (signs >> OCTET % 4 & 0x11111111) << w.SIGN_BIT
    return codes[:, :, None]


@triton.jit
def grid_run(w: tl.tuple, words: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    """Decode a run of a grid type. A lane's two weights of an octet are one byte of the octet's codes."""
    same_bytes = 0x40 + 0x11 * tl.arange(0, 4)[None, None, :]
    return _levels_of(w, pick_bytes(_octet(w, words, 2 * RUN), _octet(w, words, 2 * RUN + 1), same_bytes))
