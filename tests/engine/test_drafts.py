"""Drafts change how many passes a reply takes, and nothing else."""

import itertools
from functools import partial

import numpy as np
import pytest

from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine import SamplingParams, SamplingRequest
from ringlet.engine.planning.spec_costs import MAX_VERIFY_ROWS, verify_costs
from ringlet.engine.spec_decode.draft_model import DraftModelProposer
from ringlet.engine.spec_decode.ngram import NgramProposer
from ringlet.engine.spec_decode.proposer import DraftPlanner, Method
from ringlet.engine.spec_decode.verifier import Verifier
from ringlet.quant import TYPES
from ringlet.weights import WeightFile
from tests.support.engines import InstantGrammar, Late, absent_gpu, configured, logits_of, new_engine
from tests.support.model_files import PACKED_MIXTURE, PROMPT, Converted, Synthetic, rewritten

SEEDED = SamplingParams(seed=1, repeat_penalty=1.2, logit_bias={7: 1.0})
PROMPTS = [PROMPT[:55], PROMPT[5:44], PROMPT[9:71]]  # two of their replies cross into a second page
PLAIN = configured(REFERENCE, spec_type="none")
DRAFTING = configured(REFERENCE, spec_type="lookup")


class Foresight:
    """Knows the reply, and gets one draft of every step wrong: the first, then the second, and so on."""

    cost, max_sequences = 0, 4

    def __init__(self, texts, request, wrong=0):
        self.text = next(text for text in texts if text[: len(request.token_ids)] == request.token_ids)
        self.wrong = wrong

    def acceptance_rates(self, known, count):
        return [1.0] * min(count, 4)

    def propose(self, known, count):
        wrong, self.wrong = self.wrong % 5, self.wrong + 1
        drafts = [*self.text, *[0] * count][len(known) :][:count]
        return [token ^ (i == wrong) for i, token in enumerate(drafts)]


class Evens(InstantGrammar):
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


def finished(engine, prompts, new_grammar=lambda: None, **options):
    options = {"max_tokens": 20} | options
    requests = [engine.submit(prompt, SEEDED, grammar=new_grammar(), **options) for prompt in prompts]
    while engine.busy:
        engine.step()
    return requests


def rescored(engine, request, count):
    """Return the logprobs that one pass over the whole text gives the reply's `count` tokens."""
    return logits_of(engine, request.token_ids[:-1]).log_softmax(1)[-count:][range(count), request.tokens]


def foreseeing(engine, plain, stagger=0):
    texts, wrong = [request.token_ids + request.end_token for request in plain], itertools.count(0, stagger)
    engine._speculation.planner.method = Method(lambda request: Foresight(texts, request, next(wrong)))
    return engine


@pytest.mark.parametrize("ahead", [False, True], ids=["in step", "ahead"])
@pytest.mark.parametrize("name", ["qwen35", "llama3"])
def test_a_rejection_at_any_depth_changes_no_token_and_no_score(files, name, ahead):
    def replies(engine):
        return finished(engine, PROMPTS, iter([None, Evens(), None]).__next__, logprobs=True)

    plain = replies(new_engine(files[name], PLAIN, context=256))
    engine = foreseeing(new_engine(files[name], DRAFTING, context=256), plain)
    engine._runs_ahead = ahead
    for ours, theirs in zip(replies(engine), plain, strict=True):
        assert ours.tokens == theirs.tokens
        assert not ours.grammar or ours.grammar.seen == theirs.grammar.seen
        assert [s.logprob for s in ours.logprobs] == pytest.approx(
            [s.logprob for s in theirs.logprobs], abs=1e-3
        )
        assert 5 < ours.accepted < ours.drafted
    assert engine.occupancy().pages_free == engine.occupancy().pages


@pytest.mark.parametrize("ahead", [False, True], ids=["in step", "ahead"])
def test_a_late_mask_changes_no_token_and_the_others_keep_drafting(files, ahead):
    def replies(engine, looks):
        return finished(engine, PROMPTS, iter([None, Late(looks), None]).__next__)

    plain = replies(new_engine(files["qwen35"], PLAIN, context=256), 0)
    engine = foreseeing(new_engine(files["qwen35"], DRAFTING, context=256), plain)
    engine._runs_ahead = ahead
    drafted = replies(engine, 2)
    assert [each.tokens for each in drafted] == [each.tokens for each in plain]
    assert drafted[0].accepted > 5


def test_a_page_that_drafts_take_reaches_the_host_before_they_write_it(files):
    def replies(engine):
        prompts = PROMPT[::-1], PROMPTS[0], PROMPT[::-1]
        return [finished(engine, [prompt], boundaries=[], logprobs=True)[0] for prompt in prompts]

    plain = replies(new_engine(files["llama3"], PLAIN, context=512))
    engine = new_engine(files["llama3"], DRAFTING, context=128, max_num_seqs=1, kv_offload=True)
    *_, last = replies(foreseeing(engine, plain))
    assert last.num_cached_tokens == len(PROMPT) - 1
    assert [s.logprob for s in last.logprobs] == pytest.approx(
        [s.logprob for s in plain[2].logprobs], abs=1e-3
    )


@pytest.mark.parametrize("device", ["cpu_backend", "kernel_backend"])
def test_the_kernels_commit_only_the_accepted_rows(files, device, request):
    device = configured(request.getfixturevalue(device), spec_type="lookup")
    if device.info.name == "interpreter":
        pytest.skip("needs a GPU")
    (plain,) = finished(new_engine(files["qwen35"], PLAIN, context=128), PROMPTS[:1], logprobs=True)
    engine = foreseeing(new_engine(files["qwen35"], device, context=128), [plain])
    (ours,) = finished(engine, PROMPTS[:1], logprobs=True)
    expected = rescored(engine, ours, 20)
    assert [score.logprob for score in ours.logprobs] == pytest.approx(expected.tolist(), abs=0.02)
    assert 0 < ours.accepted < ours.drafted


@pytest.mark.parametrize(("drafts", "rows"), [([], 1), ([0, 6, 7], 1), ([5, 0, 7], 2), ([5, 6, 7], 4)])
def test_no_draft_after_a_wrong_one_is_accepted(kernel_backend, drafts, rows):
    buffers = [kernel_backend.constant(np.int32(x)) for x in (drafts, [5, 6, 7][: len(drafts)], [0])]
    kernel_backend.count_accepted(*buffers)
    assert buffers[-1].tolist() == [rows]


@pytest.mark.parametrize(
    ("name", "unused"),
    [
        ("qwen35", "commit"),
        pytest.param("lfm2", "commit", marks=pytest.mark.targets),
        pytest.param("granitehybrid", "commit", marks=pytest.mark.targets),
        pytest.param("qwen4exp", "commit_on_device", marks=pytest.mark.targets),
    ],
)
def test_the_device_counts_the_accepted_drafts_unless_the_host_keeps_a_state(
    model_backend, tmp_path, monkeypatch, name, unused
):
    """The first sequence's first draft is wrong, and the other's third."""
    monkeypatch.delattr(Verifier, unused)
    file = WeightFile(Converted(name).write(tmp_path))
    prompts, options = [PROMPT[:2], PROMPT[5:7]], {"max_tokens": 6, "logprobs": True}
    plain = finished(reference := new_engine(file, PLAIN, context=128), prompts, **options)
    engine = foreseeing(new_engine(file, model_backend, context=128, spec_type="lookup"), plain, 2)
    engine._speculation.planner._costs = [0.01] * 17
    for ours in finished(engine, prompts, **options):
        expected = rescored(reference, ours, 6)
        assert [score.logprob for score in ours.logprobs] == pytest.approx(expected.tolist(), abs=0.02)
        assert 0 < ours.accepted < ours.drafted


@pytest.mark.parametrize("drafts", [1, 3, 7])
@pytest.mark.parametrize("model", [Synthetic("qwen35-tiny", "Q2_0", 256), PACKED_MIXTURE], ids=str)
def test_each_size_of_step_scores_packed_weights_rightly_on_a_gpu(kernel_backend, tmp_path, model, drafts):
    if not kernel_backend.is_cuda:
        pytest.skip("needs a GPU")
    file = WeightFile(model.write(tmp_path))
    engine = new_engine(file, kernel_backend, context=128, spec_type="lookup", spec_draft_n_max=drafts)
    foreseeing(engine, finished(engine, PROMPTS[:1]))._speculation.planner._costs = [0.01] * 17
    (ours,) = finished(engine, PROMPTS[:1], logprobs=True)
    expected = rescored(new_engine(file, PLAIN, context=128), ours, 20)
    errors = expected.numpy() - [s.logprob for s in ours.logprobs]
    assert ours.accepted and np.abs(errors).mean() < 0.1


@pytest.mark.parametrize("counter", ["host", pytest.param("device", marks=pytest.mark.targets)])
def test_an_end_among_right_drafts_leaves_a_true_checkpoint(files, counter, request):
    device = DRAFTING if counter == "host" else request.getfixturevalue("model_backend")
    cold = new_engine(files["qwen35"], PLAIN, context=128)
    (plain,) = finished(cold, PROMPTS[:1])
    engine = foreseeing(new_engine(files["qwen35"], device, context=128, spec_type="lookup"), [plain])
    cut = next(at for at in range(8, 20) if plain.tokens[at] not in plain.tokens[:at])
    engine._scheduler.cache._plan_checkpoints = (
        lambda *_: []
    )  # so that the reply's end is the only checkpoint
    (first,) = finished(engine, PROMPTS[:1], end_tokens={plain.tokens[cut]}, boundaries=[])
    assert (first.tokens, first.finish_reason) == (plain.tokens[:cut], "stop")
    later = [first.token_ids + first.end_token + PROMPT[:5]]
    (ours,), (theirs,) = (
        finished(e, later, boundaries=[], max_tokens=1, logprobs=True) for e in (engine, cold)
    )
    assert ours.num_cached_tokens == len(first.token_ids)
    tolerance = 1e-3 if counter == "host" else 0.01  # The kernels multiply in fp16.
    assert ours.logprobs[0].logprob == pytest.approx(theirs.logprobs[0].logprob, abs=tolerance)


def test_drafts_find_the_pages_of_a_sliding_window(tmp_path):
    path = Converted("gemma3-capped").write(tmp_path)
    file = WeightFile(rewritten(path, tmp_path / "long.gguf", {"gemma3.context_length": 1 << 17}))
    prompts = [(PROMPT * 8)[:630]]
    plain = finished(new_engine(file, PLAIN, context=704), prompts)
    engine = foreseeing(
        new_engine(file, DRAFTING, context=2048, max_num_seqs=1, max_prefill_tokens=128), plain
    )
    (ours,) = finished(engine, prompts)
    assert engine.runner.budget.swa_pages and ours.accepted and ours.tokens == plain[0].tokens


def test_drafts_stop_at_the_end_of_the_context(files):
    plain = finished(new_engine(files["llama3"], PLAIN, context=64), PROMPTS[:1])
    (ours,) = finished(foreseeing(new_engine(files["llama3"], DRAFTING, context=64), plain), PROMPTS[:1])
    assert ours.token_ids == plain[0].token_ids and len(ours.token_ids) == 64 and ours.accepted


def test_a_model_that_drafts_for_itself_is_always_right(files):
    device = configured(REFERENCE, spec_type="model", spec_draft_n_max=6)
    engine = new_engine(files["llama3"], device, context=256, draft_file=files["llama3"])
    engine._speculation.planner.method = Method(partial(DraftModelProposer, engine._draft, 0))
    replies = []
    for each in engine, new_engine(files["llama3"], PLAIN, context=256):
        replies.append(each.submit(PROMPTS[0], SamplingParams(seed=3), max_tokens=20))
        while each.busy:
            each.step()
    assert replies[0].tokens == replies[1].tokens and replies[0].accepted == replies[0].drafted > 12


def test_lookup_follows_the_longest_match_and_repeats_a_cycle():
    known = [9, 1, 2, 3, 4, 5, 8, 2, 3, 4, 6, 7, 1, 2, 3, 4]
    lookup = NgramProposer(len(known))
    assert len(lookup.acceptance_rates(known, 3)) == 3 and lookup.propose(known, 3) == [5, 8, 2]
    assert lookup.acceptance_rates([*known, 0], 3) == []
    cycle = [1, 2] * 3
    lookup = NgramProposer(2)
    assert lookup.acceptance_rates(cycle, 5) and lookup.propose(cycle, 5) == [1, 2, 1, 2, 1]


def by_lookup(device):
    return DraftPlanner(
        Method(lambda request: NgramProposer(request.prompt_length)), verify_costs(device, TYPES["Q4_0"]), 15
    )


def test_drafts_grow_with_the_match_and_yield_to_load(cpu_backend):
    def lengths(*matches):
        requests = [SamplingRequest([*range(100), *range(match)], SEEDED, 50, ()) for match in matches]
        return list(by_lookup(cpu_backend).lengths(requests).values())

    assert lengths(3) == lengths(*[30] * 5) == []
    assert lengths(30)[0] >= 7
    assert lengths(30, 0)[1:] in ([0], [])


def test_a_gpu_compiles_only_the_steps_that_save_time():
    h100, other = absent_gpu("sm_90"), configured(absent_gpu("sm_86"), matmul="fp16")
    assert [h100.verify_sizes(TYPES[name], MAX_VERIFY_ROWS, 1024) for name in ("Q2_0", "Q4_K")] == [
        [2, 8, 16],
        [2, 4, 16],
    ]
    assert other.verify_sizes(TYPES["Q2_0"], MAX_VERIFY_ROWS) == [16]
    costs = verify_costs(h100, TYPES["Q2_0"], 1024)
    assert costs == sorted(costs) and costs[3] == costs[8] < costs[9] < verify_costs(h100, TYPES["Q2_0"])[9]


def test_a_lookup_that_keeps_missing_stops_drafting(cpu_backend):
    phrase, drafting = [*range(20)], by_lookup(cpu_backend)
    request = SamplingRequest([*phrase, 100, *phrase], SEEDED, 5000, ())
    assert drafting.lengths([request])
    for start in range(1000, 5000, 40):  # each phrase comes twice, and then goes on differently
        fresh = [*range(start, start + 16)]
        for ending in start + 20, start + 21:
            request.token_ids += [*fresh, ending]
            drafting.lengths([request])
    request.token_ids += [*range(6000, 6016), 1, *range(6000, 6016)]
    assert not drafting.lengths([request])
