"""The matmul of `int8.py` for sm_90, in Gluon: persistent, warp-specialized and stream-K.

Three producers fill a ring of slices in shared memory: codes and tokens by TMA, and scales by `cp.async`.
Only the tokens wait for the kernel before. Each *team* is a warpgroup that expands its rows' codes in
registers, and multiplies them by `wgmma`. No program ever waits for another: where several share a tile, the
last to arrive adds up their partial sums, in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ringlet.backends.base import Launch
from ringlet.backends.common.context import Context
from ringlet.backends.triton.core.intrinsics import pdl_launch_dependents, pdl_wait
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.operands import SLICE
from ringlet.backends.triton.matmul.folding import expand, fold, row_gains
from ringlet.backends.triton.matmul.loading import make_resident
from ringlet.backends.triton.matmul.stream_k import PARTIAL_SUMS, Schedule, pick_tile, schedule
from ringlet.weights import Matrix

PRODUCER = gl.constexpr(40)  # registers of a producer's thread
# Later releases of Triton than 3.6 have the first of each pair of names.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Ring(NamedTuple):
    codes: Any  # [stages * teams, rows, 16 words]
    scales: Any  # [stages * teams, rows, groups]
    xs: Any  # [stages * 2 halves, tokens, 128]
    full: Any  # a barrier for each stage, at which the producers arrive
    empty: Any  # a barrier for each stage, at which the teams arrive


@gluon.jit
def _count_pieces(work: Schedule) -> gl.tensor:
    first = gl.program_id(0) * work.share
    last = gl.minimum(first + work.share, work.rest)
    return work.waves + gl.where(first < last, (last - 1) // work.slices - first // work.slices + 1, 0)


@gluon.jit
def _piece(work: Schedule, i: gl.tensor) -> gl.tuple:
    """Return piece `i`'s tile of rows and of tokens, its range of slices, and its tile among the shared."""
    first, whole = gl.program_id(0) * work.share, i < work.waves
    last = gl.minimum(first + work.share, work.rest)
    shared = first // work.slices + i - work.waves
    tile = gl.where(
        whole, i * gl.num_programs(0) + gl.program_id(0), work.waves * gl.num_programs(0) + shared
    )
    start = gl.where(whole, 0, gl.maximum(first - shared * work.slices, 0))
    stop = gl.where(whole, work.slices, gl.minimum(last - shared * work.slices, work.slices))
    return tile // work.token_tiles, tile % work.token_tiles, start, stop, shared


@gluon.jit
def _advance(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = stage == ring.full.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _produce_codes(work: Schedule, Codes: tma.tensor_descriptor, ring: Ring) -> None:
    TEAMS: gl.constexpr = ring.codes.shape[0] // ring.full.shape[0]
    ROWS: gl.constexpr = ring.codes.shape[1]
    stage, phase = 0, 1
    for piece in range(_count_pieces(work)):
        row_tile, _, start, stop, _ = _piece(work, piece)
        for i in range(start, stop):
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(ring.full.index(stage), TEAMS * ROWS * 64)
            for team in gl.static_range(TEAMS):
                at, target = (
                    [(row_tile * TEAMS + team) * ROWS, i * 16],
                    ring.codes.index(stage * TEAMS + team),
                )
                tma_load(Codes, at, ring.full.index(stage), target)
            stage, phase = _advance(ring, stage, phase)


@gluon.jit
def _produce_scales(work: Schedule, Blocks: gl.tensor, ring: Ring) -> None:
    TEAMS: gl.constexpr = ring.codes.shape[0] // ring.full.shape[0]
    ROWS: gl.constexpr = ring.codes.shape[1]
    GROUPS: gl.constexpr = ring.scales.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, GROUPS], [32, 1], [2, 1], [1, 0])
    groups = gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :]
    stage, phase = 0, 1
    for piece in range(_count_pieces(work)):
        row_tile, _, start, stop, _ = _piece(work, piece)
        rows = row_tile * TEAMS * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        for i in range(start, stop):
            mbarrier.wait(ring.empty.index(stage), phase)
            for team in gl.static_range(TEAMS):
                at = (gl.minimum(rows + team * ROWS, work.height - 1) * work.slices + i) * GROUPS + groups
                async_load(ring.scales.index(stage * TEAMS + team), Blocks + at)
            async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
            stage, phase = _advance(ring, stage, phase)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _produce_tokens(work: Schedule, X: tma.tensor_descriptor, ring: Ring) -> None:
    TOKENS: gl.constexpr = ring.xs.shape[1]
    stage, phase, pieces = 0, 1, _count_pieces(work)
    pdl_wait()
    for piece in range(pieces):
        _, token_tile, start, stop, _ = _piece(work, piece)
        for i in range(start, stop):
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.expect(ring.full.index(stage), TOKENS * 256)
            for half in gl.static_range(2):
                at, target = [token_tile * TOKENS, i * 256 + half * 128], ring.xs.index(stage * 2 + half)
                tma_load(X, at, ring.full.index(stage), target)
            stage, phase = _advance(ring, stage, phase)


@gluon.constexpr_function
def _unit_layout(rows: int, words: int, groups: int = 4) -> Any:
    """Lay out `[rows, groups, words]` so that a thread has neighbouring rows, and one unit of each."""
    return gl.BlockedLayout([rows // 32, 1, words], [8, groups, 4 // groups], [4, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _output_layout(rows: int, tokens: int) -> Any:
    """Describe `wgmma`'s sums as `[tokens, rows]`, where a thread's rows are neighbours."""
    each = rows // 32
    registers = [[0, 1 << i] for i in range(each.bit_length() - 1)]
    registers += [[1 << i, 0] for i in range(tokens.bit_length() - 1) if i not in (1, 2)]
    lanes = [[2, 0], [4, 0], [0, each], [0, 2 * each], [0, 4 * each]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 8 * each], [0, 16 * each]], [], [tokens, rows])


@triton.jit
def _bytes_of(word: gl.tensor) -> gl.tensor:
    """View words as bytes at no cost. That needs a word's four copies to be a thread's next elements."""
    four = tl.reshape(tl.join(tl.join(word, word), tl.join(word, word)), word.shape + [4])  # noqa: RUF005
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [four], tl.int8, True, 4)


@gluon.jit
def _multiply_slice(
    ring: Ring, stage: gl.tensor, gain: gl.tensor, sums: gl.tensor, TEAM: gl.constexpr, ADDS: gl.constexpr
) -> gl.tensor:
    """Return the product, plus `sums` if `ADDS`. The second half expands while the first multiplies."""
    ROWS: gl.constexpr = ring.codes.shape[1]
    GROUPS: gl.constexpr = ring.scales.shape[2]
    UNITS: gl.constexpr = _unit_layout(ROWS, 2)
    own = stage * (ring.codes.shape[0] // ring.full.shape[0]) + TEAM
    table = fold(ring.scales.index(own).load(gl.SliceLayout(2, _unit_layout(ROWS, 1, GROUPS))), gain[:, None])
    table = table[:, :, None].broadcast_to([ROWS, GROUPS, 4 // GROUPS]).reshape([ROWS, 4, 1])
    table = gl.convert_layout(table, UNITS, assert_trivial=True)
    words = ring.codes.index(own).load(gl.BlockedLayout([ROWS // 32, 4], [8, 4], [4, 1], [1, 0]))
    halves = gl.split(words.reshape([ROWS, 4, 2, 2]).permute([0, 1, 3, 2]))
    running = hopper.warpgroup_mma_init(sums)
    for half in gl.static_range(2):
        tile = expand(gl.convert_layout(halves[half], UNITS, assert_trivial=True), table, _bytes_of)
        tile = tile.reshape([4, 8, ROWS // 64, 2, 128]).permute([2, 0, 3, 1, 4]).reshape([ROWS, 128])
        tile = gl.convert_layout(tile, gl.DotOperandLayout(0, sums.type.layout, 4), assert_trivial=True)
        x = ring.xs.index(stage * 2 + half).permute([1, 0])
        running = hopper.warpgroup_mma(tile, x, running, use_acc=ADDS or half > 0, is_async=True)
    return hopper.warpgroup_mma_wait(0, [running])


@gluon.jit
def _join_pieces(
    work: Schedule, sums: gl.tensor, shared: gl.tensor, Partial: gl.tensor, Arrivals: gl.tensor,
    STRIDE: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Store a piece's sums. Its tile's last piece gets true and the tile's sums, and resets the count."""
    AT_ONCE: gl.constexpr = max(min(4096 // sums.numel, 4), 1)
    own = gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))[:, None] * sums.shape[1]
    own += gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    earliest = shared * work.slices // work.share
    pieces = ((shared + 1) * work.slices - 1) // work.share - earliest + 1
    gl.store(Partial + (gl.program_id(0) + shared) * STRIDE + own, sums)
    barrier()
    is_last = gl.atomic_add(Arrivals, 1) == pieces - 1
    if is_last:
        gl.store(Arrivals, 0)
        sums = gl.zeros_like(sums)
        for first in range(0, pieces, AT_ONCE):
            for i in gl.static_range(AT_ONCE):
                at = Partial + (earliest + shared + first + i) * STRIDE + own
                if AT_ONCE == 1:
                    sums += gl.load(at, cache_modifier=".cg")
                else:
                    sums += gl.load(at, first + i < pieces, 0, cache_modifier=".cg")
    return is_last, sums


@gluon.jit
def _consume(work: Schedule, pointers: gl.tuple, ring: Ring, TEAM: gl.constexpr) -> None:
    Gains, Scales, Y, Partial, Arrivals = pointers
    TEAMS: gl.constexpr = ring.codes.shape[0] // ring.full.shape[0]
    ROWS: gl.constexpr = ring.codes.shape[1]
    TOKENS: gl.constexpr = ring.xs.shape[1]
    SLICE_SCALES: gl.constexpr = Partial.dtype.element_ty == gl.float32
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 32])
    GAINS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, _unit_layout(ROWS, 1, ring.scales.shape[2])))
    OUT: gl.constexpr = _output_layout(ROWS, TOKENS)
    token, row = (
        gl.arange(0, TOKENS, gl.SliceLayout(1, OUT))[:, None],
        gl.arange(0, ROWS, gl.SliceLayout(0, OUT)),
    )
    stage, phase = 0, 0
    for piece in range(_count_pieces(work)):
        row_tile, token_tile, start, stop, shared = _piece(work, piece)
        first_row = (row_tile * TEAMS + TEAM) * ROWS
        rows = first_row + gl.arange(0, ROWS, GAINS)
        gain = gl.load(Gains + rows, rows < work.height, 1.0)
        pdl_wait()
        sums = gl.zeros([ROWS, TOKENS], Partial.dtype.element_ty, SUMS)
        for i in range(start, stop):
            if SLICE_SCALES:
                own = gl.minimum(gl.arange(0, TOKENS, gl.SliceLayout(0, SUMS)), work.tokens - 1)
                scale = gl.load(Scales + i * work.tokens + own)[None, :]
            mbarrier.wait(ring.full.index(stage), phase)
            if SLICE_SCALES:
                product = _multiply_slice(
                    ring, stage, gain, gl.zeros([ROWS, TOKENS], gl.int32, SUMS), TEAM, False
                )
            else:
                sums = _multiply_slice(ring, stage, gain, sums, TEAM, True)
            barrier()
            mbarrier.arrive(ring.empty.index(stage))
            if SLICE_SCALES:
                sums += product.to(gl.float32) * scale
            stage, phase = _advance(ring, stage, phase)
        out = sums.reshape([ROWS // 64, 4, 2, 8, TOKENS]).permute([4, 1, 3, 0, 2]).reshape([TOKENS, ROWS])
        out, is_whole = gl.convert_layout(out, OUT, assert_trivial=True), stop - start == work.slices
        if not is_whole:
            Own, Count = Partial + TEAM * TOKENS * ROWS, Arrivals + shared * TEAMS + TEAM
            is_whole, out = _join_pieces(work, out, shared, Own, Count, TEAMS * TOKENS * ROWS)
        if is_whole:
            tokens, columns = token_tile * TOKENS + token, first_row + row[None, :]
            y = (
                out.to(gl.float32)
                * gl.convert_layout(1 / gain, row.type.layout, assert_trivial=True)[None, :]
            )
            if not SLICE_SCALES:
                y *= gl.load(Scales + tokens, tokens < work.tokens)
            at = Y + (token_tile * TOKENS).to(gl.int64) * work.height + (token * work.height + columns)
            gl.store(at, y, (tokens < work.tokens) & (columns < work.height))


@gluon.jit(do_not_specialize=["tokens", "slices", "token_tiles", "waves", "share", "rest"])
def int8_wgmma(
    Codes: tma.tensor_descriptor, Blocks: gl.tensor, X: tma.tensor_descriptor, pointers: gl.tuple,
    tokens: gl.tensor, height: gl.tensor, slices: gl.tensor, token_tiles: gl.tensor, waves: gl.tensor,
    share: gl.tensor, rest: gl.tensor,
    GROUPS: gl.constexpr, TEAMS: gl.constexpr, STAGES: gl.constexpr, REGISTERS: gl.constexpr,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = Codes.block_shape[0]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    pdl_launch_dependents()
    xs = gl.allocate_shared_memory(gl.int8, [STAGES * 2, X.block_shape[0], 128], X.layout)
    codes = gl.allocate_shared_memory(gl.int32, [STAGES * TEAMS, ROWS, 16], Codes.layout)
    scales = gl.allocate_shared_memory(gl.float16, [STAGES * TEAMS, ROWS, GROUPS], PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 2 + 64)  # Two TMA warps arrive once, and two more by each thread.
        mbarrier.init(empty.index(stage), TEAMS)
    hopper.fence_async_shared()
    ring = Ring(codes, scales, xs, full, empty)
    work = Schedule(tokens, height, slices, token_tiles, waves, share, rest)
    if TEAMS == 1:  # Gluon takes only a literal list of partitions. The first has the kernel's own warps.
        gl.warp_specialize([
            (_consume, (work, pointers, ring, 0)), (_produce_scales, (work, Blocks, ring)),
            (_produce_codes, (work, Codes, ring)), (_produce_tokens, (work, X, ring)),
        ], [2, 1, 1], [PRODUCER, PRODUCER, PRODUCER])  # fmt: skip
    elif TEAMS == 2:
        gl.warp_specialize([
            (_consume, (work, pointers, ring, 0)), (_consume, (work, pointers, ring, 1)),
            (_produce_scales, (work, Blocks, ring)), (_produce_codes, (work, Codes, ring)),
            (_produce_tokens, (work, X, ring)),
        ], [4, 2, 1, 1], [REGISTERS, PRODUCER, PRODUCER, PRODUCER])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (work, pointers, ring, 0)), (_consume, (work, pointers, ring, 1)),
            (_consume, (work, pointers, ring, 2)), (_produce_scales, (work, Blocks, ring)),
            (_produce_codes, (work, Codes, ring)), (_produce_tokens, (work, X, ring)),
        ], [4, 4, 2, 1, 1], [REGISTERS, REGISTERS, PRODUCER, PRODUCER, PRODUCER])  # fmt: skip


def bind(context: Context, matrix: Matrix, x: Tensor, scales: Tensor, y: Tensor) -> list[Launch]:
    """Bind the product by swizzled int8 `x`, whose `scales` are `[slices, tokens]` or `[tokens]`."""
    store, device, (codes, blocks, _) = context.store, context.device, make_resident(context.store, matrix)
    tile = pick_tile(len(y))
    programs, work = schedule(tile, len(y), matrix.rows, matrix.width, device)
    partial = store.keep("partial sums", lambda: y.new_empty(PARTIAL_SUMS * device.processors))
    arrivals = store.keep("arrivals", lambda: y.new_zeros(4 * device.processors, dtype=torch.int32))
    partial = partial if scales.ndim == 2 else partial.view(torch.int32)  # Its type tells the kernel which.
    pointers = row_gains(store, matrix), scales, y, partial, arrivals
    for_team = (tile.registers * (tile.teams + 1) - PRODUCER.value) // tile.teams // 8 * 8
    launch = KernelLaunch(
        int8_wgmma, (programs,), device,
        TensorDescriptor.from_tensor(codes, [tile.rows, 16], gl.NVMMASharedLayout(64, 32)), blocks,
        TensorDescriptor.from_tensor(x, [tile.tokens, 128], gl.NVMMASharedLayout(128, 8)), pointers, *work,
        SLICE // matrix.type.group, tile.teams, tile.stages, for_team, num_warps=4, maxnreg=tile.registers,
    )  # fmt: skip
    return [launch]
