"""What follows a forward pass: logits processors, sampling, and handing the results to their requests."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ringlet.backends.base import Buffer, Program, SamplingMetadata, ScheduledSeq
from ringlet.engine.core.logprobs import Logprob, queue_logprobs
from ringlet.engine.core.request import Request, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler, SchedulerOutput
from ringlet.engine.worker.model_runner import LmHead, ModelRunner

# A step waits for its grammars' masks for a share of its own time, which on a GPU the forward pass hides.
MIN_MASK_WAIT, MAX_MASK_WAIT = 0.003, 0.05  # in seconds; a request that runs alone gets the most
_SHARE, _HIDDEN_SHARE = 0.1, 0.5


class PendingTokens(NamedTuple):
    """Samples that are queued on the device."""

    requests: list[SamplingRequest]  # one for each sample
    read: Callable[[], list[int]]
    late_rows: Sequence[int] = ()
    logprob_rows: Sequence[int] = ()
    read_logprobs: Callable[[], list[Logprob]] = list

    def results(self) -> Iterator[tuple[SamplingRequest, int, Logprob | None]]:
        """Wait for the tokens. A request whose mask was late gets none."""
        tokens, logprobs = self.read(), dict(zip(self.logprob_rows, self.read_logprobs(), strict=True))
        rows = enumerate(zip(self.requests, tokens, strict=True))
        return (
            (request, token, logprobs.get(row)) for row, (request, token) in rows if row not in self.late_rows
        )


class OutputProcessor:
    """Turns logits into tokens. Its methods add to `advanced` the requests that gain a token or finish."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self.pending: PendingTokens | None = None  # the last step's tokens, until the host reads them
        self._last_masked = 0.0  # when the last step stopped waiting for masks

    def process(
        self, step: SchedulerOutput, backbone: Program, advanced: list[Request]
    ) -> PendingTokens | None:
        """Queue a step's samples. If they need the last token, it is read while the step runs."""
        for request, (rows, seq) in zip(
            step.prefill_requests, backbone.batch.seqs[len(step.decodes) :], strict=True
        ):
            self._read_prompt_logits(request, backbone, rows.start, seq, advanced)
        if not step.samples:
            return None
        requests, samples = list(step.samples), list(step.samples.values())
        head = self._runner.head_for(backbone, samples)
        if any(request.reads_last_token for request in requests):
            self.catch_up(advanced)
        return self.sample(head, requests, samples)

    def sample(
        self, head: LmHead, requests: list[SamplingRequest], samples: list[SamplingMetadata]
    ) -> PendingTokens:
        """Queue the biases, the masks and the samples, on a row of the head's logits for each request."""
        runner, backend = self._runner, self._runner.backend
        logprob_rows = [row for row, request in enumerate(requests) if request.logprobs is not None]
        raw_logits = backend.gather(head.logits, logprob_rows) if logprob_rows else None
        late_rows = self._late_rows(requests)
        for row, request in enumerate(requests):
            if row in late_rows:
                request.num_pending_tokens = 0
                if request in self._scheduler.running:  # A preempted request computes its logits again.
                    request.held_logits = backend.gather(head.logits, [row])
            elif not request.finish_reason:
                if request.params.logit_bias:
                    backend.add_logit_bias(head.logits[row], self._bias(request))
                if request.grammar and (mask := request.grammar.mask()) is not None:
                    runner.mask(head.logits[row], mask)
        chosen = self._sample_on_host(head, requests, late_rows)
        read = runner.sample(head, samples, chosen)
        if raw_logits is None:
            return PendingTokens(requests, read, late_rows)
        tokens = backend.gather(runner.latest, [samples[row].slot for row in logprob_rows])
        return PendingTokens(
            requests, read, late_rows, logprob_rows, queue_logprobs(backend, raw_logits, tokens)
        )

    def sample_held(self, advanced: list[Request]) -> None:
        """Sample from held logits whose masks have come. If nothing else can run, wait a little for one."""
        running = self._scheduler.running
        held = [r for r in running if isinstance(r, SamplingRequest) and r.held_logits is not None]
        wait = MIN_MASK_WAIT / len(held) if held and len(held) == len(running) else 0
        for request in held:
            if request.grammar and request.held_logits is not None and request.grammar.ready(wait):
                self.catch_up(advanced)
                head, wait = self._runner.head(1), 0
                self._runner.backend.copy(request.held_logits, head.logits)
                request.held_logits = None
                self.collect(self.sample(head, [request], [request.schedule_sample()]), advanced)

    def collect(self, pending: PendingTokens, advanced: list[Request]) -> None:
        for request, token, logprob in pending.results():
            if not request.finish_reason:
                self.deliver(request, token, logprob)
                advanced.append(request)

    def deliver(self, request: SamplingRequest, token: int, logprob: Logprob | None) -> None:
        request.accept(token, logprob)
        if request.finish_reason:
            self._scheduler.remove(request)

    def catch_up(self, advanced: list[Request]) -> None:
        """Read the last step's tokens now, if they are still pending."""
        if earlier := self.pending:
            self.pending = None
            self.collect(earlier, advanced)

    def _sample_on_host(
        self, head: LmHead, requests: list[SamplingRequest], late_rows: Sequence[int]
    ) -> dict[int, int]:
        """Return a token for each row whose request has a host sampler. This waits for the logits."""
        reads = [
            (row, request, request.host_sampler, self._runner.backend.download(head.logits[row]))
            for row, request in enumerate(requests)
            if request.host_sampler and not request.finish_reason and row not in late_rows
        ]
        return {
            row: sample(read(), request.token_ids, request.random(len(request.token_ids)))
            for row, request, sample, read in reads
        }

    def _late_rows(self, requests: list[SamplingRequest]) -> list[int]:
        """Wait briefly for the masks. Other requests never wait for a grammar whose last mask was slow."""
        alone = len(self._scheduler.running) + len(self._scheduler.waiting) == 1
        now, share = time.perf_counter(), _HIDDEN_SHARE if self._runner.backend.info.is_async else _SHARE
        wait = (
            MAX_MASK_WAIT
            if alone
            else min(max(share * (now - self._last_masked), MIN_MASK_WAIT), MAX_MASK_WAIT)
        )
        late = []
        for row, request in enumerate(requests):
            if (grammar := request.grammar) and not request.finish_reason:
                left = now + wait - time.perf_counter() if alone or grammar.mask_seconds < wait else 0
                if not grammar.ready(max(left, 0)):
                    late.append(row)
        self._last_masked = time.perf_counter()
        return late

    def _bias(self, request: SamplingRequest) -> Buffer:
        """Return `logit_bias` as a dense row, so that its length adds nothing to a step."""
        if request.bias is None:
            given, row = request.params.logit_bias, np.zeros(self._runner.plan.vocabulary, np.float32)
            row[np.fromiter(given, np.int64)] = np.fromiter(given.values(), np.float32)
            request.bias = self._runner.backend.constant(row)
        return request.bias

    def _read_prompt_logits(
        self, request: Request, backbone: Program, first_row: int, seq: ScheduledSeq, advanced: list[Request]
    ) -> None:
        rows = request.wanted_rows(first_row, seq)
        if rows and not request.finish_reason:
            for logits in self._runner.logits(backbone, rows):
                request.read_logits(self._runner.backend, logits)
            if request.finish_reason:
                self._scheduler.remove(request)
                advanced.append(request)
