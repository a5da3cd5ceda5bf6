"""Turns weights from the CPU's layout into the GPU's, on the GPU.

Both layouts only move a row's bits about. So the moves are found by repacking random rows both ways, and one
kernel serves every weight type with no knowledge of either layout.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ringlet.backends.common.context import Store, as_tensor
from ringlet.backends.common.device import Device
from ringlet.backends.cpu.matmul import layout as cpu_layout
from ringlet.backends.triton.core.intrinsics import rotate_left
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.matmul import layout
from ringlet.quant import Packed, WeightType

SAMPLES = 128  # random rows; two unrelated bits agree in all of them with a chance of 2⁻¹²⁸
MAX_WORDS = 64  # words of each of a tile's rows that one program writes


@triton.jit
def move_bits(
    Source: tl.tensor, Target: tl.tensor, Moves: tl.tensor, SOURCE_WORDS: tl.constexpr, WORDS: tl.constexpr,
    TERMS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write Target, `[rows, WORDS]`, from Source, `[rows / TILE, SOURCE_WORDS, TILE]`."""
    tile, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    words = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    Own, out = Moves + tl.minimum(words, WORDS - 1), tl.zeros([BLOCK, TILE], tl.int32)
    for term in tl.static_range(TERMS):
        move, mask = tl.load(Own + 2 * term * WORDS), tl.load(Own + (2 * term + 1) * WORDS)
        bits = tl.load(Source + (tile * SOURCE_WORDS + (move >> 5)) * TILE + lanes).to(tl.int32)
        out |= rotate_left(bits, move & 31) & mask
    tl.store(Target + (tile * TILE + lanes) * WORDS + words, out, words < WORDS)


class Plane(NamedTuple):
    """One plane of the GPU's layout, and how it is made from the CPU's plane of the same name."""

    like: Tensor  # one row
    # int32 [terms, 2, words]. A word is the sum of its terms. Each is a source word's index times 32 plus
    # the bits by which that is rotated left, and then a mask.
    moves: np.ndarray


@cache
def planes_of(kind: WeightType, width: int) -> list[Plane | None]:
    """Return the GPU's planes for rows of this type and width. A plane that the type lacks is None."""
    blocks = np.random.default_rng(0).integers(0, 256, (SAMPLES, kind.nbytes(width)), np.uint8)
    sources = map(as_tensor, cpu_layout.repack(Packed(kind, blocks)))
    targets = layout.repack(Packed(kind, as_tensor(blocks)))
    return [
        None
        if target is None
        else Plane(target[:1], _find_moves(_words(source).mT.flatten(0, 1), _rows(target)))
        for source, target in zip(sources, targets, strict=True)
    ]


def bind_moves(
    store: Store,
    device: Device,
    planes: Sequence[Plane | None],
    sources: Sequence[Any],
    targets: Sequence[Any],
) -> Iterator[KernelLaunch]:
    """Bind a matrix's conversion. It follows a copy on another stream, so it must not start early."""
    for plane, source, target in zip(planes, sources, targets, strict=True):
        if plane:
            (tiles, source_words, tile), (terms, _, words) = source.shape, plane.moves.shape
            block = min(triton.next_power_of_2(words), MAX_WORDS)
            yield KernelLaunch(
                move_bits, (tiles, triton.cdiv(words, block)), replace(device, overlaps_launches=False),
                _words(source), _rows(target), store.constant(plane.moves), source_words, words, terms, tile,
                block,
            )  # fmt: skip


def _words(plane: Tensor) -> Tensor:
    return plane.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[plane.itemsize])


def _rows(plane: Tensor) -> Tensor:
    """View a plane as `[rows, words]`, in words of four bytes if they divide a row."""
    rows = plane.flatten(1).view(torch.uint8)
    return rows if rows.shape[1] % 4 else rows.view(torch.int32)


def _histories(rows: Tensor) -> list[bytes]:
    """Return for each bit of a row its values in all rows."""
    bits = np.unpackbits(rows.contiguous().view(torch.uint8).numpy(), axis=1, bitorder="little")
    return [bytes(history) for history in np.packbits(bits.T, axis=1)]


def _find_moves(source: Tensor, target: Tensor) -> np.ndarray:
    origins = {history: divmod(bit, 8 * source.itemsize) for bit, history in enumerate(_histories(source))}
    masks = [defaultdict[int, int](int) for _ in range(target.shape[1])]
    for bit, history in enumerate(_histories(target)):
        if any(history):
            (word, place), (origin, earlier_place) = divmod(bit, 8 * target.itemsize), origins[history]
            masks[word][32 * origin + (place - earlier_place) % 32] |= 1 << place
    moves = np.zeros((max(map(len, masks)), 2, len(masks)), np.uint32)
    for word, terms in enumerate(masks):
        for term, move in enumerate(terms.items()):
            moves[term, :, word] = move
    return moves.view(np.int32)
