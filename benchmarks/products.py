"""Matmuls as the engine binds them, over more copies of a matrix than any cache holds."""

from collections import defaultdict
from dataclasses import replace

import torch

from benchmarks.timing import CYCLED_BYTES, median_seconds
from ringlet.backends.base import Batch, Bindings, Bucket, Launch
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.context import Store
from ringlet.backends.common.kernel_backend import run_each
from ringlet.check.harness.inputs import random_matrix
from ringlet.graph.ops.matmul import Matmul
from ringlet.graph.trace import linear, trace
from ringlet.weights import Matrix

DISTINCT_ROWS = 1024


def resident_copies(
    backend: TorchBackend, store: Store, type_name: str, rows: int, width: int
) -> list[Matrix]:
    first = Matrix.stack(*[random_matrix(type_name, DISTINCT_ROWS, width)] * (rows // DISTINCT_ROWS))
    planes = backend.repacker.make_resident(store, first)
    copies = [replace(first) for _ in range(CYCLED_BYTES // first.nbytes)]
    for copy in copies:
        store.keep(copy, lambda: planes._make(p if p is None else p.clone() for p in planes))
    return [first, *copies]


def bind(
    backend: TorchBackend, store: Store, matrices: list[Matrix], tokens: int
) -> tuple[list[Launch], list[Launch]]:
    """Return the launches that make the operand, and those of the products."""
    graph, place = (
        trace(lambda x: tuple(linear(x, m) for m in matrices), matrices[0].width),
        backend.device.place,
    )
    values = defaultdict(lambda: torch.randn(tokens, matrices[0].width, device=place))
    values |= dict.fromkeys(graph.outputs, torch.empty(tokens, matrices[0].rows, device=place))
    batch = Batch(Bucket(0, tokens), backend, max_pages=0, latest=torch.zeros(1, device=place))
    rounding, products = [], []
    for node, launch in backend.lower(graph, Bindings(store, batch, values)):
        (products if isinstance(node.op, Matmul) else rounding).append(launch)
    return rounding, products


def seconds(backend: TorchBackend, rounding: list[Launch], products: list[Launch]) -> float:
    run_each(rounding)
    return median_seconds(backend, backend.link(products, backend.new_store()))
