"""Drafts change how many passes a reply takes, and nothing else."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ringlet.device import CPU, absent_gpu
from ringlet.engine import Engine, Request, Sampling
from ringlet.engine.drafts.choice import Drafting, Source
from ringlet.engine.drafts.costs import step_costs, step_sizes
from ringlet.engine.drafts.lookup import Lookup
from ringlet.engine.drafts.small_model import SmallModel
from ringlet.quant import TYPES
from ringlet.settings import Settings
from ringlet.targets import TARGETS
from ringlet.weights import WeightFile
from tests.support.model_files import PACKED_MIXTURE, PROMPT, Converted, Synthetic, rewritten

SEEDED = Sampling(seed=1, repeat_penalty=1.2, logit_bias={7: 1.0})
PROMPTS = [PROMPT[:55], PROMPT[5:44], PROMPT[9:71]]  # two of their replies cross into a second page
PLAIN = replace(CPU, settings=Settings(spec_type="none"))
DRAFTING = replace(CPU, settings=Settings(spec_type="lookup"))


class Foresight:
    """Knows the reply, and gets one draft of every step wrong: the first, then the second, and so on."""

    cost, most_sequences = 0, 4

    def __init__(self, texts, request):
        self.text = next(text for text in texts if text[: len(request.known)] == request.known)
        self.wrong = 0

    def odds(self, known, count):
        return [1.0] * min(count, 4)

    def propose(self, known, count):
        wrong, self.wrong = self.wrong % 5, self.wrong + 1
        drafts = [*self.text, *[0] * count][len(known) :][:count]
        return [token ^ (i == wrong) for i, token in enumerate(drafts)]


class Evens:
    """Allows an odd id only as every third token."""

    def __init__(self):
        self.seen = []

    def mask(self):
        return None if len(self.seen) % 3 == 2 else np.arange(256) % 2 == 0

    def accept(self, token):
        self.seen.append(token)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    return {name: WeightFile(Converted(name).write(folder)) for name in ("qwen35", "llama3")}


def finished(engine, prompts, new_constraint=lambda: None, **wishes):
    wishes = {"max_tokens": 20} | wishes
    requests = [engine.submit(prompt, SEEDED, constraint=new_constraint(), **wishes) for prompt in prompts]
    while engine.busy:
        engine.step()
    return requests


def foreseeing(engine, plain):
    texts = [request.known + request.ending for request in plain]
    engine._speculation.drafting.source = Source(lambda request: Foresight(texts, request))
    return engine


@pytest.mark.parametrize("ahead", [False, True], ids=["in step", "ahead"])
@pytest.mark.parametrize("name", ["qwen35", "llama3"])
def test_a_rejection_at_any_depth_changes_no_token_and_no_score(files, name, ahead):
    def replies(engine):
        return finished(engine, PROMPTS, iter([None, Evens(), None]).__next__, scores=True)

    plain = replies(Engine(files[name], PLAIN, context=256))
    engine = foreseeing(Engine(files[name], DRAFTING, context=256), plain)
    engine._runs_ahead = ahead
    for ours, theirs in zip(replies(engine), plain, strict=True):
        assert ours.tokens == theirs.tokens
        assert not ours.constraint or ours.constraint.seen == theirs.constraint.seen
        assert [s.logprob for s in ours.scores] == pytest.approx([s.logprob for s in theirs.scores], abs=1e-3)
        assert 5 < ours.accepted < ours.drafted
    assert engine.occupancy().pages_free == engine.occupancy().pages


def test_a_page_that_drafts_take_reaches_the_host_before_they_write_it(files):
    def replies(engine):
        prompts = PROMPT[::-1], PROMPTS[0], PROMPT[::-1]
        return [finished(engine, [prompt], boundaries=[], scores=True)[0] for prompt in prompts]

    plain = replies(Engine(files["llama3"], PLAIN, context=512))
    engine = Engine(files["llama3"], DRAFTING, context=128, sequences=1, spill_pages=True)
    *_, last = replies(foreseeing(engine, plain))
    assert last.reused == len(PROMPT) - 1
    assert [s.logprob for s in last.scores] == pytest.approx([s.logprob for s in plain[2].scores], abs=1e-3)


@pytest.mark.parametrize("device", ["cpu_device", "kernel_device"])
def test_the_kernels_commit_only_the_accepted_rows(files, device, request):
    device = replace(request.getfixturevalue(device), settings=Settings(spec_type="lookup"))
    if device.name == "interpreter":
        pytest.skip("needs a GPU")
    (plain,) = finished(Engine(files["qwen35"], PLAIN, context=128), PROMPTS[:1], scores=True)
    engine = foreseeing(Engine(files["qwen35"], device, context=128), [plain])
    (ours,) = finished(engine, PROMPTS[:1], scores=True)
    expected = engine.logits(ours.known[:-1]).log_softmax(1)[-20:][range(20), ours.tokens]
    assert [score.logprob for score in ours.scores] == pytest.approx(expected.tolist(), abs=0.02)
    assert 0 < ours.accepted < ours.drafted


@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("model", [Synthetic("qwen35-tiny", "Q2_0", 256), PACKED_MIXTURE], ids=str)
def test_each_size_of_step_scores_packed_weights_rightly_on_a_gpu(kernel_device, tmp_path, model, drafts):
    if not kernel_device.is_gpu:
        pytest.skip("needs a GPU")
    file, settings = WeightFile(model.write(tmp_path)), Settings(spec_type="lookup", spec_draft_n_max=drafts)
    engine = Engine(file, replace(kernel_device, settings=settings), context=128)
    foreseeing(engine, finished(engine, PROMPTS[:1]))._speculation.drafting._costs = [0.01] * 17
    (ours,) = finished(engine, PROMPTS[:1], scores=True)
    logits = Engine(file, PLAIN, context=128).logits(ours.known[:-1])
    errors = logits.log_softmax(1)[-20:][range(20), ours.tokens].numpy() - [s.logprob for s in ours.scores]
    assert ours.accepted and np.abs(errors).mean() < 0.1


def test_an_end_inside_an_accepted_run_leaves_a_true_checkpoint(files):
    cold = Engine(files["qwen35"], PLAIN, context=128)
    (plain,) = finished(cold, PROMPTS[:1])
    engine = foreseeing(Engine(files["qwen35"], DRAFTING, context=128), [plain])
    cut = next(at for at in range(8, 20) if plain.tokens[at] not in plain.tokens[:at])
    engine._scheduler.cache._stops = lambda *_: []  # so that the reply's end is the only checkpoint
    (first,) = finished(engine, PROMPTS[:1], end_tokens={plain.tokens[cut]}, boundaries=[])
    assert (first.tokens, first.finish_reason) == (plain.tokens[:cut], "stop")
    later = [first.known + first.ending + PROMPT[:5]]
    (ours,), (theirs,) = (
        finished(e, later, boundaries=[], max_tokens=1, scores=True) for e in (engine, cold)
    )
    assert ours.reused == len(first.known)
    assert ours.scores[0].logprob == pytest.approx(theirs.scores[0].logprob, abs=1e-3)


def test_drafts_find_the_pages_of_a_sliding_window(tmp_path):
    path = Converted("gemma3-capped").write(tmp_path)
    file = WeightFile(rewritten(path, tmp_path / "long.gguf", {"gemma3.context_length": 1 << 17}))
    prompts = [(PROMPT * 8)[:630]]
    plain = finished(Engine(file, PLAIN, context=704), prompts)
    engine = foreseeing(Engine(file, DRAFTING, context=2048, sequences=1, step_tokens=128), plain)
    (ours,) = finished(engine, prompts)
    assert engine.runner.budget.twins and ours.accepted and ours.tokens == plain[0].tokens


def test_drafts_stop_at_the_end_of_the_context(files):
    plain = finished(Engine(files["llama3"], PLAIN, context=64), PROMPTS[:1])
    (ours,) = finished(foreseeing(Engine(files["llama3"], DRAFTING, context=64), plain), PROMPTS[:1])
    assert ours.known == plain[0].known and len(ours.known) == 64 and ours.accepted


def test_a_model_that_drafts_for_itself_is_always_right(files):
    device = replace(CPU, settings=Settings(spec_type="model", spec_draft_n_max=6))
    engine = Engine(files["llama3"], device, context=256, draft_file=files["llama3"])
    engine._speculation.drafting.source = Source(partial(SmallModel, engine._small, 0))
    replies = []
    for each in engine, Engine(files["llama3"], PLAIN, context=256):
        replies.append(each.submit(PROMPTS[0], Sampling(seed=3), max_tokens=20))
        while each.busy:
            each.step()
    assert replies[0].tokens == replies[1].tokens and replies[0].accepted == replies[0].drafted > 12


def test_lookup_follows_the_longest_match_and_repeats_a_cycle():
    known = [9, 1, 2, 3, 4, 5, 8, 2, 3, 4, 6, 7, 1, 2, 3, 4]
    lookup = Lookup(len(known))
    assert len(lookup.odds(known, 3)) == 3 and lookup.propose(known, 3) == [5, 8, 2]
    assert lookup.odds([*known, 0], 3) == []
    cycle = [1, 2] * 3
    lookup = Lookup(2)
    assert lookup.odds(cycle, 5) and lookup.propose(cycle, 5) == [1, 2, 1, 2, 1]


def by_lookup(device):
    return Drafting(
        Source(lambda request: Lookup(request.prompt_length)), step_costs(device, TYPES["Q4_0"]), 15
    )


def test_drafts_grow_with_the_match_and_yield_to_load(cpu_device):
    def lengths(*matches):
        requests = [Request([*range(100), *range(match)], SEEDED, 50, ()) for match in matches]
        return list(by_lookup(cpu_device).lengths(requests).values())

    assert lengths(3) == lengths(*[30] * 5) == []
    assert lengths(30)[0] >= 7
    assert lengths(30, 0)[1:] in ([0], [])


def test_a_gpu_records_only_the_steps_that_save_time():
    h100, other = (absent_gpu(TARGETS[name]) for name in ("sm_90", "sm_86"))
    assert [step_sizes(h100, TYPES[name]) for name in ("Q2_0", "Q4_K")] == [[2, 8, 16], [2, 4, 16]]
    assert step_sizes(other, TYPES["Q2_0"]) == [16]
    assert (costs := step_costs(h100, TYPES["Q2_0"])) == sorted(costs) and costs[3] == costs[8] < costs[9]


def test_a_lookup_that_keeps_missing_stops_drafting(cpu_device):
    phrase, drafting = [*range(20)], by_lookup(cpu_device)
    request = Request([*phrase, 100, *phrase], SEEDED, 5000, ())
    assert drafting.lengths([request])
    for start in range(1000, 5000, 40):  # each phrase comes twice, and then goes on differently
        fresh = [*range(start, start + 16)]
        for ending in start + 20, start + 21:
            request.known += [*fresh, ending]
            drafting.lengths([request])
    request.known += [*range(6000, 6016), 1, *range(6000, 6016)]
    assert not drafting.lengths([request])
