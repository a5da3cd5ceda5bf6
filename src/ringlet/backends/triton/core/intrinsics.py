"""Inline PTX, each piece beside the portable fallback that serves the interpreter and AMD."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq, current_target

from ringlet.backends.common.targets import imitated_target

# A global constexpr is part of a kernel's cache key, so imitated and native builds never share code.
_imitated = imitated_target()
NEWEST_PTX = tl.constexpr(_imitated.capability // 10 if _imitated else 99)


@triton.constexpr_function
def _compiles_for(major: int) -> bool:
    return not triton.knobs.runtime.interpret and cuda_capability_geq(major)


@triton.constexpr_function
def has_ptx(major: int = 7) -> bool:
    return bool(major <= NEWEST_PTX.value and _compiles_for(major))


@triton.jit
def pdl_launch_dependents() -> None:
    """Let the next launch start (PDL), once every program of this launch has reached this call."""
    if has_ptx(9):
        gdc_launch_dependents()


@triton.jit
def pdl_wait() -> None:
    """Wait for the earlier kernels of the step (PDL). Before this call, a kernel must not store, return, or
    read anything that they write, unless one of them waited for that before it let this kernel start."""
    if has_ptx(9):
        gdc_wait()


@triton.jit
def wait_for_dot(product: tl.tensor) -> tl.tensor:
    """Make a loop wait here for a `tl.dot` whose left operand is in registers.

    Triton 3.6 otherwise leaves `wgmma` reading those registers while the next iteration overwrites them.
    """
    if _compiles_for(9):
        REGISTER: tl.constexpr = "=f,0" if product.dtype == tl.float32 else "=r,0"
        product = tl.inline_asm_elementwise("", REGISTER, [product], product.dtype, True, 1)
    return product


@triton.jit
def laid_out_like(words: tl.tensor, loaded: tl.tensor) -> tl.tensor:
    """Give `words` the layout of `loaded`, at no cost. A layout of their own would need barriers."""
    if has_ptx():
        words = tl.inline_asm_elementwise("", "=r,0,r", [words, loaded], tl.int32, True, 1)
    return words


@triton.constexpr_function
def _has_sudot4() -> bool:
    target = None if triton.knobs.runtime.interpret else current_target()
    return bool(target and str(target.arch).startswith(("gfx11", "gfx120")))


@tl.core.extern
def _sudot4(unsigned: tl.tensor, signed: tl.tensor, total: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """Call RDNA's `v_dot4_i32_iu8`. A flag before each word says if it is signed, and the last clamps."""
    symbols = {(tl.int1, tl.int32) * 2 + (tl.int32, tl.int1): ("llvm.amdgcn.sudot4", tl.int32)}
    arguments = [False, unsigned, True, signed, total, False]
    return tl.core.extern_elementwise("", "", arguments, symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def dp4a(unsigned: tl.tensor, signed: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Add the dot product of four unsigned bytes and four signed bytes to `total`."""
    if has_ptx():
        total = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [unsigned, signed, total], tl.int32, True, 1
        )
    elif _has_sudot4():
        total = _sudot4(unsigned, signed, total)
    else:
        for byte in tl.static_range(4):
            total += ((unsigned >> 8 * byte) & 0xFF) * ((signed << 24 - 8 * byte) >> 24)
    return total


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Return `1 / x` in one instruction. A division takes seven, to serve subnormal numbers."""
    if has_ptx():
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 1.0 / x


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Compute `tl.sigmoid` in a third of its instructions, with zero for a subnormal result."""
    return reciprocal(1.0 + tl.exp2(x * -1.4426950408889634))


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Permute bytes as `prmt` does: nibble `i` of `selector` picks byte `i` from the two words' eight."""
    if has_ptx():
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1
        )
    else:
        picked = 0
        for byte in tl.static_range(4):
            index = selector >> 4 * byte
            picked |= (tl.where(index & 4 == 0, low, high) >> (index & 3) * 8 & 0xFF) << 8 * byte
    return picked


@triton.jit
def rotate_left(word: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Rotate by 0 to 31 bits. The compiler makes one funnel shift of this."""
    unsigned, by = word.to(tl.uint32, bitcast=True), bits.to(tl.uint32)
    return (unsigned << by | unsigned >> (32 - by & 31)).to(tl.int32, bitcast=True)


@triton.constexpr_function
def _loading_ptx(bits: int, evicts_first: bool, pinned: bool) -> str:
    kind = f"{'b' if bits == 32 else 'u'}{bits}"
    space = "global" if pinned else "global.nc"
    if not evicts_first:
        return f"ld.{space}.{kind} $0, [$1];"
    policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
    return f"{{{policy} ld.{space}.L2::cache_hint.{kind} $0, [$1], policy;}}"


# tl.load gives a scale a layout of its own, and converting it puts barriers in the inner loop. A load
# in assembly takes the layout of its use.
@triton.jit
def load_weight(pointer: tl.tensor, PINNED: tl.constexpr) -> tl.tensor:
    """Load up to 32 bits of a weight as int32. If `PINNED`, the load never sinks below a wait or a fence."""
    if has_ptx():
        bits: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth
        code: tl.constexpr = _loading_ptx(bits, has_ptx(8), PINNED)
        return tl.inline_asm_elementwise(code, "=r,l", [pointer], tl.int32, not PINNED, 1)
    else:
        return tl.load(pointer).to(tl.int32)


@triton.jit
def load_fresh(pointer: tl.tensor) -> tl.tensor:
    """Gather 32-bit values in the layout of their use. They bypass L1, which only `pdl_wait` would renew."""
    if has_ptx():
        words = tl.inline_asm_elementwise("ld.global.cg.b32 $0, [$1];", "=r,l", [pointer], tl.int32, False, 1)
        return words.to(pointer.dtype.element_ty, bitcast=True)
    else:
        return tl.load(pointer)


@triton.constexpr_function
def _storing_ptx(bits: int) -> str:
    return f"{{.reg .pred wanted; setp.ne.b32 wanted, $3, 0; @wanted st.global.b{bits} [$1], $2;}}"


@triton.jit
def scatter(pointer: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Store int8 or fp32 values from the threads that hold them. `tl.store` regroups them, by barriers."""
    if has_ptx():
        BITS: tl.constexpr = values.dtype.primitive_bitwidth
        operands = [pointer, values.to(tl.int32, bitcast=BITS == 32), mask.to(tl.int32)]
        tl.inline_asm_elementwise(_storing_ptx(BITS), "=r,l,r,r", operands, tl.int32, False, 1)
    else:
        tl.store(pointer, values, mask)


@triton.jit
def scatter_reduced(pointer: tl.tensor, values: tl.tensor, mask: tl.tensor, axis: tl.tensor) -> None:
    """Scatter the results of a reduction, from the threads at the start of `axis`, its range of indices."""
    scatter(pointer, values, mask & (axis == 0) if has_ptx() else mask)


@triton.jit
def end_basic_block() -> None:
    """Issue the loads above before any arithmetic below, by a branch that is never taken.

    `ptxas` otherwise interleaves them with their uses, and a short kernel waits for memory several times.
    """
    if has_ptx():
        tl.inline_asm_elementwise(
            "{.reg .pred never; again: mov.u32 $0, %nsmid; setp.eq.u32 never, $0, 0; "
            "@never bar.warp.sync -1; @never bra again;}",
            "=r,~{memory}", [], tl.int32, False, 1,
        )  # fmt: skip


@triton.jit
def fence_loads() -> None:
    """Issue the loads above before those below. To save registers, `ptxas` would sink each to its use."""
    if has_ptx():
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def prefetch(Start: tl.tensor, count: tl.tensor, MAX_COUNT: tl.constexpr) -> None:
    """Bring `count` constants into the L2 cache while a kernel waits. A step's weights flush them out."""
    if has_ptx(9) and Start is not None:
        SECTOR: tl.constexpr = 256 // Start.dtype.element_ty.primitive_bitwidth
        at = tl.minimum(
            tl.arange(0, triton.next_power_of_2(triton.cdiv(MAX_COUNT, SECTOR))) * SECTOR, count - 1
        )
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [Start + at], tl.int32, False, 1)


@triton.constexpr_function
def _reserving_ptx(words: int) -> str:
    return f"{{.shared .align 16 .b32 table[{words}]; mov.u32 $0, table;}}"


@triton.jit
def reserve_shared(WORDS: tl.constexpr) -> tl.tensor:
    """Return the address of new shared memory that Triton does not manage. It has no portable fallback."""
    return tl.inline_asm_elementwise(_reserving_ptx(WORDS), "=r", [], tl.int32, False, 1)


@triton.jit
def share_table(Table: tl.tensor, WORDS: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Copy a table into shared memory for `look_up`. Scattered reads are faster there than in L1."""
    if has_ptx():
        address = reserve_shared(WORDS)
        for first in tl.static_range(0, WORDS, 4 * THREADS):
            at = (first + 4 * tl.arange(0, THREADS)) % WORDS
            tl.inline_asm_elementwise(
                "{.reg .b32 a, b, c; ld.global.nc.v4.b32 {a, b, c, $0}, [$1]; "
                "st.shared.v4.b32 [$2], {a, b, c, $0};}",
                "=&r,l,r", [Table + at, address + 4 * at], tl.int32, False, 1,
            )  # fmt: skip
        # The address comes out of the barrier, so that no read can move above it.
        return tl.inline_asm_elementwise("bar.sync 0;", "=r,0", [address], tl.int32, False, 1)
    else:
        return Table


@triton.jit
def look_up(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Load a word from `table`, which is a pointer or the result of `share_table`."""
    if table.dtype == tl.int32:
        return tl.inline_asm_elementwise(
            "ld.shared.b32 $0, [$1];", "=r,r", [table + 4 * index], tl.int32, True, 1
        )
    else:
        return load_weight(table + index, False)


@triton.jit
def load_pair(pointer: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load two adjacent fp32 values. The load keeps its place in program order."""
    if has_ptx():
        first, second = tl.inline_asm_elementwise(
            "ld.global.v2.f32 {$0, $1}, [$2];", "=f,=f,l", [pointer], (tl.float32, tl.float32), False, 1
        )
    else:
        first, second = tl.load(pointer), tl.load(pointer + 1)
    return first, second


@triton.constexpr_function
def _widening_ptx(zero: int, has_min: bool) -> str:
    """Build the PTX of `widen_bytes`. Under the high byte 0x64, a byte reads as the fp16 1024 + byte."""
    apply = "fma.rn.f16x2 pair, pair, scale, bias;" if has_min else "mul.rn.f16x2 pair, pair, scale;"
    pairs = [
        f"prmt.b32 pair, $4, 0x64646464, {select}; sub.rn.f16x2 pair, pair, zero; "
        f"{apply} mov.b32 {out}, pair;"
        for select, out in ((0x4140, "{$0, $1}"), (0x4342, "{$2, $3}"))
    ]
    setup = f"mov.b32 zero, {(0x6400 + zero) * 0x10001}; mov.b32 scale, {{$5, $5}}; mov.b32 bias, {{$6, $6}};"
    return "{.reg .b32 pair, zero, scale, bias; " + setup + " ".join(pairs) + "}"


@triton.jit
def widen_bytes(
    word: tl.tensor, scale: tl.tensor, bias: tl.tensor, ZERO: tl.constexpr, HAS_BIAS: tl.constexpr
) -> tl.tensor:
    """Return fp16 `(byte - ZERO) * scale + bias` on two new axes, with byte `2 * i + j` at `[..., j, i]`."""
    if has_ptx():
        a, b, c, d = tl.inline_asm_elementwise(
            _widening_ptx(ZERO, HAS_BIAS), "=h,=h,=h,=h,r,h,h", [word, scale, bias],
            (tl.float16, tl.float16, tl.float16, tl.float16), True, 1,
        )  # fmt: skip
    else:
        a = (((word & 0xFF) - ZERO) * scale.to(tl.float32) + bias).to(tl.float16)
        b = (((word >> 8 & 0xFF) - ZERO) * scale.to(tl.float32) + bias).to(tl.float16)
        c = (((word >> 16 & 0xFF) - ZERO) * scale.to(tl.float32) + bias).to(tl.float16)
        d = (((word >> 24 & 0xFF) - ZERO) * scale.to(tl.float32) + bias).to(tl.float16)
    return tl.join(tl.join(a, b), tl.join(c, d))
