"""Matmuls as the engine binds them, over more copies of a matrix than any cache holds."""

from dataclasses import replace

import torch

from benchmarks.timing import CYCLED_BYTES, median_seconds
from ringlet.check.inputs import random_matrix
from ringlet.device import Device
from ringlet.graph.segment import Segment
from ringlet.ops.batch import Batch, Bucket
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Context, Launch, Store
from ringlet.ops.packed_matmul import LAYOUTS, Matmul
from ringlet.ops.sink import Form, Sink

DISTINCT_ROWS = 1024


def resident_copies(device: Device, store: Store, type_name: str, rows: int, width: int) -> list[Matrix]:
    first = Matrix.stack(*[random_matrix(type_name, DISTINCT_ROWS, width)] * (rows // DISTINCT_ROWS))
    planes = LAYOUTS[device.kernels].make_resident(store, first)
    copies = [replace(first) for _ in range(CYCLED_BYTES // first.nbytes)]
    for copy in copies:
        store.keep(copy, lambda: planes._make(p if p is None else p.clone() for p in planes))
    return [first, *copies]


def bind(
    device: Device, store: Store, matrices: list[Matrix], tokens: int
) -> tuple[list[Launch], list[Launch]]:
    """The launches that make the operand, and those of the products."""
    batch = Batch(Bucket(0, tokens), device, max_pages=0, latest=torch.zeros(1, device=device.place))
    context = Context(device, store, batch, {})
    x, operand = torch.randn(2, tokens, matrices[0].width, device=device.place)
    y = x.new_empty(tokens, matrices[0].rows)
    rounding = Elementwise(sink=Sink(form=Form.for_matrix(matrices[0]))).bind(context, [x], [operand])
    return rounding, [launch for m in matrices for launch in Matmul(m).bind(context, [operand], [y])]


def seconds(device: Device, rounding: list[Launch], products: list[Launch]) -> float:
    for launch in rounding:
        launch()
    return median_seconds(device, Segment(products, device).run)
