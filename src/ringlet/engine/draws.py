"""A step's tokens, from queuing their draws to handing them to their requests."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ringlet.engine.request import Request
from ringlet.engine.runner import Head, Runner, Trunk
from ringlet.engine.scheduler import Scheduler, Step
from ringlet.engine.scores import Score
from ringlet.ops.sample import Draw


class Queued(NamedTuple):
    requests: list[Request]  # of each draw
    read: Callable[[], list[int]]
    scored: Sequence[int] = ()  # places in `requests`
    read_scores: Callable[[], list[Score]] = list

    def results(self) -> Iterator[tuple[Request, int, Score | None]]:
        tokens, scores = self.read(), dict(zip(self.scored, self.read_scores(), strict=True))
        return zip(self.requests, tokens, map(scores.get, range(len(tokens))), strict=True)


class Draws:
    """`advanced` gathers the requests that gain a token or finish on the way."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self.watched: set[Request] = set()  # those with a constraint, scores or biases
        self.queued: Queued | None = None  # of the step before, if the host has not read it

    def after(self, step: Step, trunk: Trunk, advanced: list[Request]) -> Queued | None:
        """A mask needs the last token. The host waits for that while the device runs the forward pass."""
        for request in self.watched & step.slots.keys():
            self._score_prompt(request, step.slots[request], trunk)
        if not step.draws:
            return None
        requests, draws = list(step.draws), list(step.draws.values())
        if not self.watched:
            return Queued(requests, self._runner.draw(trunk, draws))
        head = self._runner.head_for(trunk, draws)
        if any(request.constraint for request in requests):
            self.catch_up(advanced)
        return self.from_head(head, requests, draws)

    def from_head(self, head: Head, requests: list[Request], draws: list[Draw]) -> Queued:
        masks = {
            row: mask
            for row, request in enumerate(requests)
            if request.constraint and not request.finish_reason
            if (mask := request.constraint.mask()) is not None
        }
        scored = [row for row, request in enumerate(requests) if request.scores is not None]
        biases = [request.sampling.logit_bias for request in requests]
        read, read_scores = self._runner.draw_watched(head, draws, masks, biases, scored)
        return Queued(requests, read, scored, read_scores)

    def _score_prompt(self, request: Request, slot: int, trunk: Trunk) -> None:
        """Only the rows that are new: a request that was preempted reads its prompt again."""
        if (scores := request.prompt_scores) is not None:
            for rows, chunk in trunk.batch.chunks:
                stop = min(chunk.past + len(chunk.tokens), request.prompt_length - 1)
                if chunk.write_slot == slot and len(scores) < stop:
                    fresh = [rows.start + at - chunk.past for at in range(len(scores), stop)]
                    scores += self._runner.score(trunk, fresh, request.known[len(scores) + 1 : stop + 1])

    def collect(self, queued: Queued) -> list[Request]:
        advanced = []
        for request, token, score in queued.results():
            if not request.finish_reason:
                self.deliver(request, token, score)
                advanced.append(request)
        return advanced

    def deliver(self, request: Request, token: int, score: Score | None) -> None:
        if score and request.scores is not None:
            request.scores.append(score)
        request.accept(token)
        if request.finish_reason:
            self.cancel(request)
        elif request.constraint:
            request.constraint.accept(token)

    def catch_up(self, advanced: list[Request]) -> None:
        if earlier := self.queued:
            self.queued = None
            advanced += self.collect(earlier)

    def cancel(self, request: Request) -> None:
        request.finish_reason = request.finish_reason or "cancelled"
        self.watched.discard(request)
        self._scheduler.remove(request)
