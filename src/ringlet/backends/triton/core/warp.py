"""Primitives for a kernel that is written per thread, so that it can feed a warp's `mma` by hand.

Compiled, each value is a scalar that differs from thread to thread, so no layout is left for Triton to pick.
In the interpreter it is a tensor with an element for each thread, and the portable fallbacks run.
Thread `4 * g + t` of a warp is member `t` of quad `g`. A *pair* is two fp16 numbers in a word.
"""

import triton
import triton.language as tl

from ringlet.backends.triton.core.intrinsics import has_ptx, reserve_shared


@triton.jit
def thread_number(WARPS: tl.constexpr) -> tl.tensor:
    if has_ptx(8):
        return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, True, 1)
    else:
        return tl.arange(0, 32 * WARPS)


@triton.constexpr_function
def _if_wanted(operand: int, instruction: str) -> str:
    return f"{{.reg .pred wanted; setp.ne.b32 wanted, ${operand}, 0; @wanted {instruction};}}"


@triton.constexpr_function
def _loading_four(passes_l1: bool) -> str:
    hints = ".L1::no_allocate.L2::256B" * passes_l1
    return str(_if_wanted(5, f"ld.global{hints}.v4.b32 {{$0, $1, $2, $3}}, [$4]"))


@triton.jit
def load_four(Words: tl.tensor, wanted: tl.tensor, PASSES_L1: tl.constexpr) -> tl.tuple:
    """Load four aligned words, in program order. Where `wanted` is false they are undefined."""
    if has_ptx(8):
        a, b, c, d = tl.inline_asm_elementwise(
            _loading_four(PASSES_L1), "=r,=r,=r,=r,l,r", [Words, tl.cast(wanted, tl.int32)],
            (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
        )  # fmt: skip
        return a, b, c, d
    else:
        words: tl.tuple = ()
        for i in tl.static_range(4):
            words += (tl.load(Words + i, tl.cast(wanted, tl.int1)),)
        return words


@triton.jit
def load_half(Halves: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Load the bits of one fp16 number, in program order. Where `wanted` is false they are zero."""
    if has_ptx(8):
        code: tl.constexpr = _if_wanted(2, "ld.global.u16 $0, [$1]")
        operands = [Halves, wanted.to(tl.int32), 0]
        return tl.inline_asm_elementwise(code, "=r,l,r,0", operands, tl.int32, False, 1)
    else:
        return tl.load(Halves, wanted, 0).to(tl.int32) & 0xFFFF


@triton.jit
def store(Floats: tl.tensor, x: tl.tensor, wanted: tl.tensor) -> None:
    if has_ptx(8):
        arguments = [Floats.to(tl.int64), x, wanted.to(tl.int32)]
        code: tl.constexpr = _if_wanted(3, "st.global.f32 [$1], $2")
        tl.inline_asm_elementwise(code, "=r,l,f,r", arguments, tl.int32, False, 1)
    else:
        tl.store(Floats, x, wanted)


@triton.jit
def keep_loads_here() -> None:
    """Pin earlier loads above this point. The assembler would otherwise move each down to its use."""
    if has_ptx(8):
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)


@triton.jit
def sum_of_warps(terms: tl.tuple, WARPS: tl.constexpr) -> tl.tensor:
    """Reduce four `terms` across warps: warp `i` gets the sum of all warps' `terms[i % 4]`, lane by lane."""
    thread, total = thread_number(WARPS), tl.zeros(terms[0].shape, tl.float32)
    if has_ptx(8):
        shared = reserve_shared(128 * WARPS) + thread % 32 * 4
        for i in tl.static_range(4):
            arguments = [shared + (thread // 32 * 4 + i) * 128, terms[i]]
            tl.inline_asm_elementwise("st.shared.f32 [$1], $2;", "=r,r,f", arguments, tl.int32, False, 1)
        tl.debug_barrier()
        for warp in tl.static_range(WARPS):
            arguments = [shared + (warp * 4 + thread // 32 % 4) * 128]
            total += tl.inline_asm_elementwise(
                "ld.shared.f32 $0, [$1];", "=f,r", arguments, tl.float32, False, 1
            )
    else:
        for i in tl.static_range(4):
            by_lane = tl.sum(tl.reshape(terms[i], [WARPS, 32]), 0, keep_dims=True)
            summed = tl.broadcast_to(by_lane, [WARPS, 32])
            total = tl.where(thread // 32 % 4 == i, tl.reshape(summed, thread.shape), total)
    return total


@triton.jit
def _unpair(pair: tl.tensor) -> tl.tensor:
    halves = tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16))
    return halves.to(tl.float16, bitcast=True).to(tl.float32)


@triton.constexpr_function
def _widening_ptx(place: int, zero: int) -> str:
    """Build the PTX of `widen_codes`. Under the right exponent, a code reads in place as fp16 code + bias."""
    exponent = 0x6400 - place * 0x400
    mask, offset, base = (bits * 0x10001 for bits in (3 << place, exponent, exponent + (zero << place)))
    return (
        f"{{.reg .b32 pair, base; lop3.b32 pair, $1, {mask}, {offset}, 0xEA; mov.b32 base, {base}; "
        "sub.rn.f16x2 pair, pair, base; mul.rn.f16x2 $0, pair, $2;}"
    )


@triton.jit
def widen_codes(halves: tl.tensor, scale: tl.tensor, PLACE: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    """Return the fp16 pair `(code - ZERO) * scale`, for the two bits at `PLACE` in each half of a word."""
    if has_ptx(8):
        return tl.inline_asm_elementwise(
            _widening_ptx(PLACE, ZERO), "=r,r,r", [halves, scale], tl.int32, True, 1
        )
    else:
        both = ((tl.join(halves, halves >> 16) >> PLACE & 3) - ZERO) * _unpair(scale)
        low, high = tl.split(both.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32))
        return low | high << 16


@triton.jit
def _quad_products(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Multiply each quad's row by every quad's column. Member `t` gets columns `2 * t` and `2 * t + 1`."""
    WARPS: tl.constexpr = rows.shape[0] // 32
    products = tl.reshape(_unpair(rows), [WARPS, 8, 1, 8]) * tl.reshape(_unpair(columns), [WARPS, 1, 8, 8])
    return tl.reshape(tl.sum(products, 3), [32 * WARPS, 2])


@triton.jit
def mma(top: tl.tuple, bottom: tl.tuple, x: tl.tuple, sums: tl.tuple) -> tl.tuple:
    """Run an m16n8k16 `mma`. A thread gives two pairs from each of row `g`, row `g + 8` and column `g`.

    Its four sums are those two rows, each times the columns `2 * t` and `2 * t + 1`.
    """
    if has_ptx(8):
        a, b, c, d = tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [top[0], bottom[0], top[1], bottom[1], x[0], x[1], sums[0], sums[1], sums[2], sums[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32), True, 1,
        )  # fmt: skip
        return a, b, c, d
    else:
        a, b = tl.split(_quad_products(top[0], x[0]) + _quad_products(top[1], x[1]))
        c, d = tl.split(_quad_products(bottom[0], x[0]) + _quad_products(bottom[1], x[1]))
        return sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d
