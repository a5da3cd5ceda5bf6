"""Cases for experts in host memory: the exchange of a step's rows, and the streaming of weights."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Batch, Bucket
from ringlet.backends.common.context import in_torch
from ringlet.backends.common.mailbox import ANSWERED, REQUESTED
from ringlet.backends.common.store import BaseContext
from ringlet.check.harness.case import CallCase, Case
from ringlet.check.harness.inputs import chunk, normal, random_matrix
from ringlet.graph.offload import Join
from ringlet.quant import TYPES, Coding
from ringlet.weights import Matrix

WIDTH, LIVE, ROWS = 1100, 3, 32


def _values() -> list[Tensor]:
    """Return an input, a router's logits, a shared expert's gate and its output, with a row of padding."""
    return [normal(LIVE + 1, width, seed=i).float() for i, width in enumerate((WIDTH, 5, 1, WIDTH))]


def _answer(x: Any, logits: Any) -> Any:
    return x + logits.sum(1)[:, None]


def _exchange(backend: Any) -> Tensor:
    """Send two values, answer in the CPU's stead, and await the answer."""
    from ringlet.backends.triton.offload.mailbox import Request, lower_join

    batch = Batch(Bucket(LIVE + 1, 0), backend, max_pages=8, latest=backend.constant(np.zeros(8, np.int32)))
    batch.load([chunk(i) for i in range(LIVE)], [])
    context = BaseContext(backend.device, backend.new_store(), batch)
    x, logits, gate, shared = (value.to(backend.device.place) for value in _values())
    request = Request(Join(), context, [x, logits], y := x.new_empty(x.shape))
    request()
    backend.synchronize()
    flags, inputs, output = request.mailbox
    output[:], flags[ANSWERED] = flags[REQUESTED] * _answer(*inputs), 1
    lower_join(Join(), context, [y, gate, shared], [y])[0]()
    return y[:LIVE].cpu()


def _exchanged() -> Tensor:
    x, logits, gate, shared = (value[:LIVE].double() for value in _values())
    return gate.sigmoid() * shared + torch.as_tensor(_answer(x, logits))


def _matrices(names: Sequence[str]) -> list[Matrix]:
    """Make a matrix for each layer. Where blocks allow, its width is not a multiple of the GPU's unit."""
    widths = (320 if TYPES[name].block <= 64 else 512 for name in names)
    return [
        random_matrix(name, ROWS, width, seed=i)
        for i, (name, width) in enumerate(zip(names, widths, strict=True))
    ]


def _streamed(names: Sequence[str], backend: Any) -> Tensor:
    """Fetch the last layer out of turn, then each in turn, and return the weights as the GPU has them."""
    from ringlet.backends.triton.offload.streaming import fetches_of

    matrices, store, weights = _matrices(names), backend.new_store(), []
    backend.stream_from_host(store, [[matrix] for matrix in matrices], backend.host().new_store())
    for matrix in matrices[-1], *matrices:
        fetches_of(store)[matrix]()
        planes = backend.repacker.make_resident(store, matrix)
        restored = backend.repacker.restore_rows(planes, matrix.type, matrix.width, slice(0, ROWS))
        weights.append(restored.dequantize().flatten().cpu())
    return torch.cat(weights)[None]


def _stored(names: Sequence[str]) -> Tensor:
    matrices = _matrices(names)
    return torch.cat([in_torch(x.pieces[0]).dequantize().flatten() for x in (matrices[-1], *matrices)])[None]


def streaming(*names: str, repeats: bool = False) -> Case:
    calls = partial(_streamed, names), partial(_stored, names)
    return CallCase(*calls, is_public=False, offloads=True, repeats=repeats)


def cases() -> Iterator[tuple[str, Case]]:
    yield "host experts, a step's rows", CallCase(_exchange, _exchanged, is_public=False, offloads=True)
    yield "host experts, streamed", streaming("Q4_K", "Q6_K", "Q5_0")
    for name, kind in TYPES.items():
        if kind.coding != Coding.TRITS:
            yield f"host experts, streamed {name}", streaming(name, repeats=True)
