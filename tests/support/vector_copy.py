"""Reads a cache's planes as attention does, with nothing after."""

import torch
import triton
import triton.language as tl

from ringlet.backends.triton.attention.vectors import bind_vectors, load_vectors, store_floats


@triton.jit
def _copy(source, out):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    store_floats(out, rows, load_vectors(source, 0, rows, rows >= 0), rows >= 0)


def copy_vectors(device, planes, kind):
    source = bind_vectors([plane.to(device.device.place) for plane in planes], kind)
    out = torch.full((*planes[0].shape[:3], source.DIM.value), torch.nan, device=device.device.place)
    _copy[(out.shape[2] // 64,)](source, bind_vectors([out]))
    return out.cpu()
