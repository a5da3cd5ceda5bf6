"""Constraints and log-probabilities, with the host reading tokens at once or, as on a GPU, one step late."""

import numpy as np
import pytest
import torch

from ringlet import InputError
from ringlet.engine import SamplingParams
from ringlet.weights import WeightFile
from tests.support.engines import InstantGrammar, Late, backend_for, logits_of, new_engine
from tests.support.model_files import PROMPT, Converted

GREEDY = SamplingParams(temperature=0)


class Counting(InstantGrammar):
    """Allows only the id after the last one."""

    def __init__(self):
        self.last = 9

    def mask(self):
        return np.arange(100) == self.last + 1

    def accept(self, token):
        self.last = token


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return WeightFile(Converted("qwen35").write(tmp_path_factory.mktemp("watched")))


@pytest.fixture(params=[False, True], ids=["in step", "ahead"])
def engine(request, file):
    engine = new_engine(file, backend_for(), context=256, max_num_seqs=3, max_prefill_tokens=128)
    engine._runs_ahead = request.param
    return engine


def finish(engine):
    while engine.busy:
        engine.step()


def test_a_mask_follows_each_token_and_binds_only_its_own_request(engine):
    alone = engine.submit(PROMPT[:20], GREEDY, max_tokens=8)
    finish(engine)
    free = engine.submit(PROMPT[:20], GREEDY, max_tokens=8)
    bound = engine.submit(PROMPT[:9], SamplingParams(seed=0), end_tokens={14}, grammar=Counting())
    finish(engine)
    assert (bound.tokens, bound.finish_reason, free.tokens) == ([10, 11, 12, 13], "stop", alone.tokens)


def test_a_bias_moves_only_its_own_request_and_yields_to_a_mask(engine):
    def submit(bias, **options):
        return engine.submit(
            PROMPT[:9], SamplingParams(temperature=0, logit_bias=bias), max_tokens=3, **options
        )

    alone = submit({})
    finish(engine)
    free, pulled, bound = submit({}), submit({7: 100, 8: 50}), submit({10: -1e6}, grammar=Counting())
    finish(engine)
    assert (free.tokens, pulled.tokens, bound.tokens) == (alone.tokens, [7, 7, 7], [10, 11, 12])
    for bad in {engine.vocabulary: 1}, {"7": 1}, {7: float("nan")}, [7]:
        with pytest.raises(InputError):
            submit(bad)


@pytest.mark.parametrize("looks", [1, 4])
def test_a_late_mask_costs_only_its_own_request_and_changes_no_token(engine, looks):
    def run(grammar):
        params = SamplingParams(seed=1, repeat_penalty=1.3, logit_bias={6: 1.0})
        bound = engine.submit(PROMPT[:9], params, max_tokens=6, grammar=grammar, logprobs=True)
        free, steps = engine.submit(PROMPT[:20], GREEDY, max_tokens=8), 0
        while not free.finish_reason:
            engine.step()
            steps += 1
        finish(engine)
        return (steps, free.tokens, bound.tokens), [each.logprob for each in bound.logprobs]

    ((steps, *tokens), scores), ((late_steps, *late_tokens), late_scores) = run(Late(0)), run(Late(looks))
    assert (late_steps <= steps, late_tokens) == (True, tokens)
    assert late_scores == pytest.approx(scores, abs=0.02)


def test_a_request_that_waits_for_its_mask_can_be_preempted_or_cancelled(engine):
    expected = engine.submit(PROMPT[:9], GREEDY, max_tokens=4, grammar=Late(0))
    finish(engine)
    cancelled, preempted = (
        engine.submit(PROMPT[:9], GREEDY, max_tokens=4, grammar=Late(5)) for _ in range(2)
    )
    engine.step()
    assert preempted.held_logits is not None
    engine._scheduler._preempt_youngest()
    engine.cancel(cancelled)
    finish(engine)
    assert (cancelled.tokens, preempted.tokens) == ([], expected.tokens)
    assert engine.occupancy().pages_free == engine.occupancy().pages


def test_scores_are_the_log_softmax_of_the_logits(engine):
    engine.submit(PROMPT[:9], GREEDY, max_tokens=9)
    options = {"grammar": Counting(), "logprobs": True, "prompt_logprobs": True}
    request = engine.submit(PROMPT * 2, GREEDY, max_tokens=3, **options)
    finish(engine)
    scores, ids = request.prompt_logprobs + request.logprobs, request.token_ids
    expected = logits_of(engine, ids[:-1]).log_softmax(1)
    ours = torch.tensor([[score.logprob, score.top_logprobs[0][1]] for score in scores])
    theirs = torch.stack([expected[range(len(expected)), ids[1:]], expected.amax(1)], 1)
    torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)


def test_nothing_is_bound_after_warming_up(file):
    engine = new_engine(file, backend_for(), context=256, max_num_seqs=3, max_prefill_tokens=128)
    engine.warm_up()
    before = engine.compile_seconds
    for length in (1, 2, 17, 70, 5, 40):
        engine.submit(PROMPT[:length], GREEDY, max_tokens=4, prompt_logprobs=True)
        engine.step()
    finish(engine)
    assert engine.compile_seconds == before
