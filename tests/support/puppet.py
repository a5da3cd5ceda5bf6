"""Makes a loaded model want to say a given text, one reply at a time. Masks still apply after it."""

from ringlet.engine import Engine
from ringlet.engine.runner import Runner
from tests.support.vocabularies import END


def make_it_say(monkeypatch, ids):
    submit, run_head, start = Engine.submit, Runner._run_head, 0

    def noting(engine, prompt, *args, **options):
        nonlocal start
        start = len(prompt)
        return submit(engine, prompt, *args, **options)

    def pulled(runner, trunk, rows):
        (span, chunk), head = trunk.batch.chunks[0], run_head(runner, trunk, rows)
        for logits, row in zip(head.sampler.logits.zero_(), rows, strict=False):
            said = chunk.past + row - span.start + 1 - start
            logits[ids[said] if 0 <= said < len(ids) else END] = 100
        return head

    monkeypatch.setattr(Engine, "submit", noting)
    monkeypatch.setattr(Runner, "_run_head", pulled)
