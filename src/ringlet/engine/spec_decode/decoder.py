"""The steps of speculative decoding.

Each token is sampled as if there were no drafts, by its own mask, penalties and random number. A draft that
foresaw it only spares the forward pass for the next one, so the reply's distribution does not change.
"""

from itertools import takewhile

from ringlet.engine.core.request import Request, SamplingRequest
from ringlet.engine.core.scheduler import Scheduler
from ringlet.engine.spec_decode.proposer import DraftPlanner
from ringlet.engine.spec_decode.verifier import Verifier
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.engine.worker.output_processor import OutputProcessor, PendingTokens

Drafts = dict[SamplingRequest, list[int]]


class SpeculativeDecoder:
    def __init__(
        self, runner: ModelRunner, scheduler: Scheduler, outputs: OutputProcessor, planner: DraftPlanner
    ) -> None:
        self._runner, self._scheduler, self._outputs, self.planner = runner, scheduler, outputs, planner
        self.verifier = Verifier(runner)

    def warm_up(self) -> None:
        self.verifier.warm_up()
        self.planner.method.warm_up()

    def step(self, advanced: list[Request]) -> bool:
        """Draft and verify, unless a plain step promises more. Return whether a step was taken."""
        if drafts := self._propose(advanced):
            self._verify(drafts)
            advanced += [request for request in drafts if request not in advanced]
        return bool(drafts)

    def _propose(self, advanced: list[Request]) -> Drafts:
        """Return drafts if they seem to pay. They need the last tokens, so the host first catches up."""
        lengths = self.planner.lengths(self._scheduler.only_decoding())
        if lengths and self._outputs.pending:
            self._outputs.catch_up(advanced)
            lengths = self.planner.lengths(self._scheduler.only_decoding())
        if not all(self._scheduler.cache.grow(r, r.length + count) for r, count in lengths.items()):
            return {}
        self._runner.copy(self._scheduler.cache.take_copies())
        return {r: self._usable(r, tokens) for r, tokens in self.planner.propose(lengths).items()}

    def _usable(self, request: SamplingRequest, drafts: list[int]) -> list[int]:
        """Stop before an end token too, so that no reply ends inside a run of accepted drafts."""
        size = self._runner.plan.vocabulary
        return list(takewhile(lambda token: token < size and token not in request.end_tokens, drafts))

    def _verify(self, drafts: Drafts) -> None:
        self.verifier.forward(self._scheduler.schedule_drafts(drafts))
        going, kept = list(drafts), dict.fromkeys(drafts, 0)
        on_device = self.verifier.counts_on_device and not any(r.reads_last_token for r in drafts)
        while going:
            pending = self._sample(drafts, going, kept)
            if on_device:  # Then this is the only round, and the device commits while the host delivers.
                self.verifier.commit_on_device()
            for request, token, logprob in pending.results():
                if request in going:
                    right = drafts[request][kept[request] :][:1] == [token]
                    kept[request] += 1
                    request.num_computed_tokens += 1
                    request.num_pending_tokens += 1
                    request.accepted += right
                    self._outputs.deliver(request, token, logprob)
                    if request.finish_reason or not right:
                        going.remove(request)
            for request in [r for r in going if r.held_logits is not None]:  # Its mask is late.
                kept[request] += 1
                request.num_computed_tokens += 1
                going.remove(request)
        if not on_device:
            self.verifier.commit(list(kept.values()))

    def _sample(
        self, drafts: Drafts, going: list[SamplingRequest], kept: dict[SamplingRequest, int]
    ) -> PendingTokens:
        """Sample after every row, as if all drafts were right. One that reads the last token gets one row."""
        lasts = {r: kept[r] if r.reads_last_token else len(drafts[r]) for r in going}
        rows = [(r, row) for r in going for row in range(kept[r], lasts[r] + 1)]
        slots = self._runner.budget.draft_slots
        samples = [r.sampling_metadata(drafts[r][kept[r] : row], slots[i]) for i, (r, row) in enumerate(rows)]
        head = self.verifier.head_for([(list(drafts).index(r), row) for r, row in rows])
        return self._outputs.sample(head, [r for r, _ in rows], samples)
