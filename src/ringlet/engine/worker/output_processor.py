"""What follows a forward pass: logits processors, sampling, and handing the results to their requests."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ringlet.backends.base import Program, SamplingMetadata, ScheduledSeq
from ringlet.engine.core.logprobs import Logprob, queue_logprobs
from ringlet.engine.core.request import Request, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler, SchedulerOutput
from ringlet.engine.worker.model_runner import LmHead, ModelRunner


class PendingTokens(NamedTuple):
    """Samples that are queued on the device."""

    requests: list[SamplingRequest]  # one for each sample
    read: Callable[[], list[int]]
    logprob_rows: Sequence[int] = ()
    read_logprobs: Callable[[], list[Logprob]] = list

    def results(self) -> Iterator[tuple[SamplingRequest, int, Logprob | None]]:
        """Wait for the tokens."""
        tokens, logprobs = self.read(), dict(zip(self.logprob_rows, self.read_logprobs(), strict=True))
        return zip(self.requests, tokens, map(logprobs.get, range(len(tokens))), strict=True)


class OutputProcessor:
    """Turns logits into tokens. Its methods add to `advanced` the requests that gain a token or finish."""

    def __init__(self, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self.pending: PendingTokens | None = None  # the last step's tokens, until the host reads them

    def process(
        self, step: SchedulerOutput, backbone: Program, advanced: list[Request]
    ) -> PendingTokens | None:
        """Queue a step's samples. A grammar needs the last token, which is read while the step runs."""
        for request, (rows, seq) in zip(
            step.prefill_requests, backbone.batch.seqs[len(step.decodes) :], strict=True
        ):
            self._read_prompt_logits(request, backbone, rows.start, seq, advanced)
        if not step.samples:
            return None
        requests, samples = list(step.samples), list(step.samples.values())
        head = self._runner.head_for(backbone, samples)
        if any(request.grammar for request in requests):
            self.catch_up(advanced)
        return self.sample(head, requests, samples)

    def sample(
        self, head: LmHead, requests: list[SamplingRequest], samples: list[SamplingMetadata]
    ) -> PendingTokens:
        """Queue the biases, the masks and the samples, on a row of the head's logits for each request."""
        runner, backend = self._runner, self._runner.backend
        logprob_rows = [row for row, request in enumerate(requests) if request.logprobs is not None]
        raw_logits = backend.gather(head.logits, logprob_rows) if logprob_rows else None
        if any(biases := [request.params.logit_bias for request in requests]):
            backend.add_logit_bias(head.logits, biases)
        for row, request in enumerate(requests):
            if request.grammar and not request.finish_reason and (mask := request.grammar.mask()) is not None:
                runner.mask(head.logits[row], mask)
        read = runner.sample(head, samples)
        if raw_logits is None:
            return PendingTokens(requests, read)
        tokens = backend.gather(runner.latest, [samples[row].slot for row in logprob_rows])
        return PendingTokens(requests, read, logprob_rows, queue_logprobs(backend, raw_logits, tokens))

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

    def _read_prompt_logits(
        self, request: Request, backbone: Program, first_row: int, seq: ScheduledSeq, advanced: list[Request]
    ) -> None:
        wanted, start = request.wanted_positions, seq.num_computed_tokens
        rows = range(first_row + wanted.start - start, first_row + min(wanted.stop - start, len(seq.tokens)))
        if rows and not request.finish_reason:
            for logits in self._runner.logits(backbone, rows):
                request.read_logits(self._runner.backend, logits)
            if request.finish_reason:
                self._scheduler.remove(request)
                advanced.append(request)
