"""Steps that check drafts.

Each token is drawn as if there were none, by its own mask, penalties and random number. A draft that
foresaw it only spares the pass for the next.
"""

from itertools import takewhile

from ringlet.engine.drafts.choice import Drafting
from ringlet.engine.draws import Draws, Queued
from ringlet.engine.request import Request
from ringlet.engine.runner import Runner
from ringlet.engine.scheduler import Scheduler
from ringlet.engine.verifier import Verifier


class Speculation:
    def __init__(self, runner: Runner, scheduler: Scheduler, draws: Draws, drafting: Drafting) -> None:
        self._runner, self._scheduler, self._draws, self.drafting = runner, scheduler, draws, drafting
        self.verifier = Verifier(runner)

    def warm_up(self) -> None:
        self.verifier.bind_all()
        self.drafting.source.warm_up()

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
        if not all(self._scheduler.cache.grow(r, r.length + count) for r, count in lengths.items()):
            return {}
        self._runner.copy(self._scheduler.cache.take_copies())
        size, drafts = self._runner.plan.vocabulary, self.drafting.propose(lengths)
        return {request: list(takewhile(size.__gt__, tokens)) for request, tokens in drafts.items()}

    def _verify(self, drafts: dict[Request, list[int]]) -> None:
        self.verifier.forward(self._scheduler.with_drafts(drafts))
        going, kept = list(drafts), dict.fromkeys(drafts, 0)
        while going:
            for request, token, score in self._draw(drafts, going, kept).results():
                if request in going:
                    right = drafts[request][kept[request] :][:1] == [token]
                    kept[request] += 1
                    request.cached += 1
                    request.unread += 1
                    request.accepted += right
                    self._draws.deliver(request, token, score)
                    if request.finish_reason or not right:
                        going.remove(request)
        self.verifier.commit(list(kept.values()))

    def _draw(
        self, drafts: dict[Request, list[int]], going: list[Request], kept: dict[Request, int]
    ) -> Queued:
        """After each row, as if all drafts were right. A grammar must see each token, so it gets one."""
        rows = [
            (r, row)
            for r in going
            for row in range(kept[r], 1 + (kept[r] if r.constraint else len(drafts[r])))
        ]
        places = self._runner.budget.draft_places
        draws = [r.draw_after(drafts[r][kept[r] : row], places[i]) for i, (r, row) in enumerate(rows)]
        head = self.verifier.head_for([(list(drafts).index(r), row) for r, row in rows])
        return self._draws.from_head(head, [r for r, _ in rows], draws)
