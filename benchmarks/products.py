"""Matmuls as the engine binds them, over more copies of a matrix than any cache holds."""

from collections import defaultdict
from dataclasses import replace

import torch

from benchmarks.timing import CYCLED_BYTES, median_seconds
from ringlet.backends.base import Backend, Batch, Bindings, Bucket, Launch
from ringlet.backends.common.kernel_backend import run_each
from ringlet.backends.common.store import BaseStore
from ringlet.check.harness.buffers import to_buffer
from ringlet.check.harness.inputs import random_matrix
from ringlet.config import HORIZONTAL_FUSION
from ringlet.graph.ops.matmul import Matmul
from ringlet.graph.trace import linear, trace
from ringlet.quant import DType
from ringlet.weights import Matrix

DISTINCT_ROWS = 1024


def resident_copies(
    backend: Backend, store: BaseStore, type_name: str, rows: int, width: int
) -> list[Matrix]:
    first = Matrix.stack(*[random_matrix(type_name, DISTINCT_ROWS, width)] * (rows // DISTINCT_ROWS))
    copies = [replace(first) for _ in range(1 + CYCLED_BYTES // first.nbytes)]
    for copy in copies:
        backend.load_matrix(store, copy, lambda nbytes: None)
    return copies


def bind(
    backend: Backend, store: BaseStore, matrices: list[Matrix], tokens: int
) -> tuple[list[Launch], list[Launch]]:
    """Return the launches that make the operand, and those of the products."""
    graph = trace(lambda x: tuple(linear(x, m) for m in matrices), matrices[0].width)
    values = defaultdict(lambda: to_buffer(backend, torch.randn(tokens, matrices[0].width)))
    values |= dict.fromkeys(graph.outputs, backend.alloc((tokens, matrices[0].rows), DType.F32))
    batch = Batch(Bucket(0, tokens), backend, max_pages=0, latest=backend.alloc((1,), DType.I32))
    apart = backend.configured(replace(backend.config, no_fuse=frozenset({HORIZONTAL_FUSION})))
    rounding, products = [], []
    for node, launch in apart.lower(graph, Bindings(store, batch, values)):
        (products if isinstance(node.op, Matmul) else rounding).append(launch)
    return rounding, products


def seconds(backend: Backend, rounding: list[Launch], products: list[Launch]) -> float:
    run_each(rounding)
    return median_seconds(backend, backend.link(products, backend.new_store()))
