"""Steps that check drafts.

Each token is drawn as if there were none, by its own mask, penalties and random number. A draft that
foresaw it only spares the pass for the next.
"""

from functools import cached_property
from itertools import takewhile

from ringlet.engine.drafts import Drafting
from ringlet.engine.draws import Draws
from ringlet.engine.request import Request
from ringlet.engine.runner import Runner
from ringlet.engine.scheduler import Scheduler
from ringlet.engine.verifier import Verifier


class Speculation:
    def __init__(self, runner: Runner, scheduler: Scheduler, draws: Draws, drafting: Drafting) -> None:
        self._runner, self._scheduler, self._draws, self.drafting = runner, scheduler, draws, drafting

    @cached_property
    def verifier(self) -> Verifier:
        return Verifier(self._runner)

    def step(self, advanced: list[Request]) -> bool:
        """Takes one, unless a plain step promises more."""
        if drafts := self._gather(advanced):
            self._verify(drafts)
            advanced += [request for request in drafts if request not in advanced]
        return bool(drafts)

    def _gather(self, advanced: list[Request]) -> dict[Request, list[int]]:
        """Drafts need the last tokens, so the host catches up with the device, if that seems to pay."""
        lengths = self.drafting.lengths(self._scheduler.only_decoding())
        if lengths and self._draws.queued:
            self._draws.catch_up(advanced)
            lengths = self.drafting.lengths(self._scheduler.only_decoding())
        if not all(self._scheduler.cache.grow(request, count) for request, count in lengths.items()):
            return {}
        size, drafts = self._runner.plan.vocabulary, self.drafting.propose(lengths)
        return {request: list(takewhile(size.__gt__, tokens)) for request, tokens in drafts.items()}

    def _verify(self, drafts: dict[Request, list[int]]) -> None:
        self.verifier.forward(self._scheduler.with_drafts(drafts))
        going, kept = list(drafts), dict.fromkeys(drafts, 0)
        while going:
            head = self.verifier.head_for([(list(drafts).index(r), kept[r]) for r in going])
            for request in going:
                kept[request] += 1
                request.cached += 1
            self._draws.collect(self._draws.from_head(head, {r: r.take_draw() for r in going}))
            right = [r for r in going if drafts[r][kept[r] - 1 : kept[r]] == r.latest]
            for request in right:
                request.accepted += 1
            going = [request for request in right if not request.finish_reason]
        self.verifier.commit(list(kept.values()))
