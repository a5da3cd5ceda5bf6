"""Cases for sampling."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Backend, Batch, Bindings, Bucket, SamplingMetadata, SamplingTable
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.buffers import to_buffer
from ringlet.check.harness.case import CallCase, Case
from ringlet.check.harness.inputs import normal
from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.ops.base import Type
from ringlet.graph.ops.sample import Sample

CUTS = [(40, 0.95, 0.05), (1, 1, 0), (0, 0.9, 0), (0, 1, 0), (100, 1, 0), (5000, 0.5, 0), (10**6, 1, 0.01)]


def sample_on(
    backend: Backend,
    logits: Tensor,
    samples: Sequence[SamplingMetadata],
    allowed: Sequence[int] | None = None,
) -> list[int]:
    rows, vocabulary = logits.shape
    latest = backend.constant(np.zeros(rows + 1, np.int32))
    mask = backend.constant(np.array(allowed or [1] * vocabulary, np.int8))
    table, value = SamplingTable(backend, rows, mask, max_history=64), Value(Type(vocabulary))
    table.load(samples)
    batch = Batch(Bucket(rows, 0), backend, max_pages=0, latest=latest)
    bindings = Bindings(backend.new_store(), batch, {value: to_buffer(backend, logits)}, sampling=table)
    for _, launch in backend.lower(Graph([value], [Node.of(Sample(), value)], []), bindings):
        launch()
    return [int(token) for token in backend.download(latest)()[: len(samples)]]


def sampling(vocabulary: int) -> CallCase:
    samples = [
        SamplingMetadata(slot, [5, 8000], 0.07 + 0.13 * slot, 1.5, *cuts, 1.2)
        for slot, cuts in enumerate(CUTS)
    ]

    def tokens(backend: Backend, dtype: torch.dtype = torch.float32) -> Tensor:
        logits = 3 * normal(len(samples) + 1, vocabulary).to(dtype)  # The last row is padding.
        return torch.tensor(sample_on(backend, logits, samples))[:, None]

    return CallCase(tokens, lambda: tokens(REFERENCE, torch.float64), is_public=False, tolerance=0)


def cases() -> Iterator[tuple[str, Case]]:
    yield "sample", sampling(9001)
