"""What follows the forward pass of a model that embeds or reranks: pooling, and then the head."""

from functools import cached_property
from itertools import chain

import numpy as np

from ringlet.backends.base import Bucket, Program
from ringlet.backends.base.batch import MAX_PREFILLS
from ringlet.engine.core.request import PoolingRequest, Request
from ringlet.engine.core.scheduler import Scheduler, SchedulerOutput
from ringlet.engine.planning.buckets import bucket_for
from ringlet.engine.worker.model_runner import ModelRunner


class Pooler:
    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler

    def process(self, step: SchedulerOutput, backbone: Program, advanced: list[Request]) -> None:
        """Average the wanted rows on the host, and add the requests that are complete to `advanced`."""
        backend, chunks = self._runner.backend, zip(step.prefill_requests, backbone.batch.seqs, strict=True)
        wanted = {
            request: request.wanted_rows(span.start, seq)
            for request, (span, seq) in chunks
            if isinstance(request, PoolingRequest)
        }
        if count := sum(map(len, wanted.values())):
            states = backbone.outputs[0][: backbone.batch.live_rows]
            if count < len(states):
                states = backend.gather(states, [*chain.from_iterable(wanted.values())])
            hidden = backend.download(states)()
            for request, rows in wanted.items():
                request.read_hidden_states(hidden[: len(rows)])
                hidden = hidden[len(rows) :]
        if complete := [request for request in wanted if not request.wanted_positions]:
            outputs = self._run_head(complete)
            for request, output in zip(complete, outputs, strict=True):
                request.output, request.finish_reason = output, "length"
                self._scheduler.remove(request)
            advanced += complete

    def warm_up(self) -> None:
        """Compile every shape of step. None of them decodes."""
        sizes = range(1, self._runner.budget.prefill_tokens + 1)
        with self._runner.compiling_together():
            for bucket in sorted({bucket_for(0, tokens) for tokens in sizes}, reverse=True):
                self._runner.backbones(bucket)

    def _run_head(self, requests: list[PoolingRequest]) -> np.ndarray:
        pooled = np.stack([request.mean for request in requests])
        if not self._runner.plan.head.ops():
            return pooled
        backend, head = self._runner.backend, self._head
        backend.upload(np.pad(pooled, ((0, MAX_PREFILLS - len(pooled)), (0, 0))), head.inputs[0])
        self._runner.workspaces[-1].lora_scales.load([request.lora_scales for request in requests])
        head.run()
        return backend.download(head.outputs[0][: len(pooled)])().copy()

    @cached_property
    def _head(self) -> Program:
        with self._runner.compiling(self._runner.backend):
            return self._runner.workspaces[-1].compile(self._runner.plan.head, Bucket(MAX_PREFILLS, 0))
