"""Makes a loaded model want to say a given text, one reply at a time. Masks still apply after it."""

from ringlet.engine.draws import Draws
from tests.support.vocabularies import END

from_head = Draws.from_head


def make_it_say(monkeypatch, ids):
    def pulled(self, head, requests, draws):
        (request,), logits = set(requests), head.sampler.logits.zero_()
        for row, said in enumerate(range(len(request.tokens), len(request.tokens) + len(draws))):
            logits[row, ids[said] if said < len(ids) else END] = 100
        return from_head(self, head, requests, draws)

    def after(self, step, trunk, advanced):
        self.catch_up(advanced)
        if step.draws:
            draws = list(step.draws.values())
            return self.from_head(self._runner.head_for(trunk, draws), list(step.draws), draws)

    monkeypatch.setattr(Draws, "from_head", pulled)
    monkeypatch.setattr(Draws, "after", after)
