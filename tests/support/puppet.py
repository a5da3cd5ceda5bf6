"""Makes a loaded model want to say a given text, one reply at a time. Masks still apply after it."""

from ringlet.engine.runner import Runner
from tests.support.vocabularies import END


def make_it_say(monkeypatch, ids):
    """A draw that does not follow on from the last one starts the text again."""
    head_for, said = Runner._head_for, 0

    def pulled(runner, trunk, draws):
        nonlocal said
        said = said + 1 if trunk.batch.chunks[0][1].past == pulled.end else 0
        (_, chunk), head = trunk.batch.chunks[0], head_for(runner, trunk, draws)
        pulled.end = chunk.past + len(chunk.tokens)
        head.sampler.logits.zero_()[0, [*ids, END][min(said, len(ids))]] = 100
        return head

    pulled.end = -1
    monkeypatch.setattr(Runner, "_head_for", pulled)
