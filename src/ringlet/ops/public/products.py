"""A caller's matmul, as the ops that the engine would bind for it. So one policy serves both."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.ops.batch import Batch, Bucket
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.embed import Embed
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Store
from ringlet.ops.packed_matmul import Matmul, cpu_layout
from ringlet.ops.public.fwht import transform_into
from ringlet.ops.public.launching import as_rows, device_for, kernel_serves, run
from ringlet.ops.public.packed_tensor import ungroup
from ringlet.ops.sink import Form, Sink
from ringlet.quant import Packed, WeightType
from ringlet.weights import Rotation

MOST_TOKENS = 8192  # in one pass, which bounds its fp32 buffers
SLICE_WEIGHTS = 1 << 24  # unpacked at a time
NARROWEST = 8  # a narrower operand leaves no room for its scales
SIGNS = b"on the device"  # stands for the signs in a `Rotation`, and is their key in the store


@dataclass(frozen=True, eq=False)
class Weight:
    """A `PackedTensor` on the far side of `torch.library`."""

    type: WeightType
    rows: int
    width: int
    planes: tuple[Tensor | None, ...]
    block: int
    signs: Tensor | None
    regroup: tuple[int, int] | None

    @cached_property
    def matrix(self) -> Matrix:
        """Once the weights are resident, the ops need only its type and shape."""
        blocks = self.planes[0] if len(self.planes) == 1 else None
        if blocks is None:
            blocks = torch.empty(self.rows, self.type.nbytes(self.width), dtype=torch.uint8, device="meta")
        return Matrix((Packed(self.type, blocks),))

    @property
    def is_rotated(self) -> bool:
        return self.block > 1 or self.signs is not None or self.regroup is not None

    def context(self, device: Device, batch: Batch) -> Context:
        store = Store(device)
        store.keep(SIGNS, lambda: self.signs)
        if len(self.planes) > 1:
            store.keep(self.matrix, lambda: self.planes)
        return Context(device, store, batch, {})

    def slices(self, device: Device, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Its rows unpacked, a few at a time, and still rotated."""
        step = max(SLICE_WEIGHTS // self.width, 1)
        for first in range(0, self.rows, step):
            rows = slice(first, min(first + step, self.rows))
            if device.kernels == "triton":
                out = torch.empty(rows.stop - first, self.width, dtype=dtype, device=device.place)
                run(device, Embed(self.matrix).bind(self.context(device, _Lookup(rows, device)), [], [out]))
                yield rows, out
            elif device.kernels == "numba":
                yield (
                    rows,
                    cpu_layout.restore_rows(self.planes, self.type, self.width, rows).dequantize().to(dtype),
                )
            else:
                yield rows, self.matrix.pieces[0][rows].dequantize().to(dtype)


class _FullBatch(Batch):
    """Rows that are all live and in no sequence. It needs no table, so nothing is uploaded."""

    def __init__(self, rows: int, device: Device) -> None:
        self.bucket, self.live_rows = Bucket(0, rows), rows
        self.live = torch.full((1,), rows, dtype=torch.int32, device=device.place)


class _Lookup(Batch):
    """Its tokens are the numbers of a matrix's rows."""

    def __init__(self, rows: slice, device: Device) -> None:
        self.tokens = self.latest = torch.arange(
            rows.start, rows.stop, dtype=torch.int32, device=device.place
        )


def forward(x: Tensor, weight: Weight) -> Tensor:
    """`x @ weight.T`, as rows."""
    device, x = device_for(x), as_rows(x)
    if kernel_serves(device, weight.width >= NARROWEST, f"matmul's kernels take widths from {NARROWEST}"):
        parts = [_packed_product(device, some, weight).to(x.dtype) for some in x.split(MOST_TOKENS)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
    out, x = x.new_empty(len(x), weight.rows), x.float()
    if weight.is_rotated:
        x = Rotation(1, regroup=weight.regroup).forward(x)
        x = transform_into(x.new_empty(x.shape), "copy", [x], weight.signs, weight.block)
    for rows, values in weight.slices(device, torch.float32):
        with torch.autocast(x.device.type, enabled=False):
            out[:, rows] = x @ values.T
    return out


def _packed_product(device: Device, x: Tensor, weight: Weight) -> Tensor:
    context = weight.context(device, _FullBatch(len(x), device))
    rotation = Rotation(weight.block, None if weight.signs is None else SIGNS, weight.regroup)
    x = x.float() if device.kernels == "numba" else x  # one variant to compile
    rounding = Elementwise(sink=Sink(rotation, form=Form.for_matrix(weight.matrix)))
    operand, y = (x.new_empty((len(x), width), dtype=torch.float32) for width in (weight.width, weight.rows))
    run(device, rounding.bind(context, [x], [operand]) + Matmul(weight.matrix).bind(context, [operand], [y]))
    return y


def backward(grad: Tensor, weight: Weight) -> Tensor:
    """`grad @ weight`, as rows. A GPU multiplies in the type of `grad`, as `torch.nn.Linear` would."""
    device, dtype = device_for(grad), grad.dtype
    grad = as_rows(grad if device.is_gpu else grad.float())
    total = grad.new_zeros((len(grad), weight.width), dtype=torch.float32)
    for rows, values in weight.slices(device, grad.dtype):
        total += grad[:, rows] @ values
    if weight.is_rotated:
        transform_into(total, "copy", [total], weight.signs, weight.block, signs_last=True)
    return ungroup(total, weight.regroup).to(dtype).contiguous()
