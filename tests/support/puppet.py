"""Makes a loaded model want to say a given text, one reply at a time. Masks still apply after it."""

from ringlet.engine.worker.output_processor import OutputProcessor
from tests.support.vocabularies import END

sample = OutputProcessor.sample


def make_it_say(monkeypatch, ids):
    def pulled(self, head, requests, samples):
        (request,), logits = set(requests), head.logits
        logits[:] = 0
        for row, said in enumerate(range(len(request.tokens), len(request.tokens) + len(samples))):
            logits[row, ids[said] if said < len(ids) else END] = 100
        return sample(self, head, requests, samples)

    def process(self, step, backbone, advanced):
        self.catch_up(advanced)
        if step.samples:
            samples = list(step.samples.values())
            return self.sample(self._runner.head_for(backbone, samples), list(step.samples), samples)

    monkeypatch.setattr(OutputProcessor, "sample", pulled)
    monkeypatch.setattr(OutputProcessor, "process", process)
