"""Makes a loaded model want to say a given text, one reply at a time. Masks still apply after it."""

from ringlet.engine.draws import Draws
from tests.support.vocabularies import END

from_head = Draws.from_head


def make_it_say(monkeypatch, ids):
    def pulled(self, head, draws):
        (request,) = draws
        said = request.length - 1 - request.prompt_length
        head.sampler.logits.zero_()[0, ids[said] if said < len(ids) else END] = 100
        return from_head(self, head, draws)

    def after(self, step, trunk, advanced):
        self.catch_up(advanced)
        if step.draws:
            return self.from_head(self._runner.head_for(trunk, list(step.draws.values())), step.draws)

    monkeypatch.setattr(Draws, "from_head", pulled)
    monkeypatch.setattr(Draws, "after", after)
