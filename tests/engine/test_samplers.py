"""The further samplers: against llama.cpp's, then inside an engine."""

import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from ringlet import InputError
from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine import SamplingParams
from ringlet.engine.core.params import LIMITS, MAX_BIAS
from ringlet.engine.sampling import SamplerChain
from ringlet.engine.sampling.candidates import Candidates
from ringlet.engine.spec_decode.proposer import Method
from ringlet.gguf import Metadata
from ringlet.llm.options import recommended_options, resolve_options
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile
from tests.engine import their_samplers as theirs
from tests.engine.test_drafts import DRAFTING, PLAIN, Foresight
from tests.support.engines import Late, backend_for, new_engine
from tests.support.model_files import PROMPT, Converted
from tests.support.scripted import VOCABULARY, WORDS
from tests.support.vocabularies import END, vocabulary

PLAIN_PARAMS = SamplingParams(seed=1, logit_bias={7: 3.0, 8: 3.0})
DRY = replace(PLAIN_PARAMS, dry_multiplier=2.0, dry_allowed_length=1, xtc_probability=0.5)
MIROSTAT = SamplingParams(seed=1, mirostat=2, mirostat_eta=1.0)


def new_chain(size=VOCABULARY, **options):
    text = Tokenizer(Metadata(vocabulary(words=WORDS))).vocabulary
    return SamplerChain(SamplingParams(**options), np.ones(size, bool), text.bytes_of, text.end_tokens)


@pytest.mark.parametrize("case", theirs.CASES)
def test_each_sampler_leaves_what_llama_cpps_leaves(case, monkeypatch):
    chain, history = new_chain(**theirs.CASES[case]), list(theirs.PROMPT)

    def draw(candidates, uniform):
        assert theirs.summary(*candidates) == pytest.approx(expected, abs=0.005), step
        return candidates.ids.tolist().index(token)

    monkeypatch.setattr(Candidates, "draw", draw)
    for step, (token, *expected) in enumerate(json.loads(theirs.RECORD.read_text())[case]):  # noqa: B007
        history.append(chain.sample(theirs.logits_at(step), history, Random(0)))
    assert len(history) == len(theirs.PROMPT) + theirs.STEPS


def test_xtc_acts_on_its_share_of_steps_whatever_the_draw():
    chain, logits = (
        new_chain(3, xtc_probability=0.25, temperature=1.0),
        np.log([0.6, 0.2, 0.2]) - [0, 0, 1e-3],
    )
    counts = np.bincount([chain.sample(logits, [0], Random(seed)) for seed in range(2000)])
    assert counts / 2000 == pytest.approx([0.45, 0.15, 0.4], abs=0.03)


def test_a_ban_does_not_widen_top_n_sigma():
    chain, logits = new_chain(4, **theirs.OFF, top_n_sigma=1.0), np.array([0, 0.1, 0.5, -MAX_BIAS])
    assert {chain.sample(logits, [0], Random(seed)) for seed in range(20)} == {2}


def test_infill_counts_a_token_with_those_that_it_begins():
    logits, quick = np.full(VOCABULARY, -30.0), VOCABULARY - 3
    logits[[ord(" "), quick, *b"abcd"]] = np.log([0.12, 0.16, 0.18, 0.18, 0.18, 0.18])
    assert new_chain(samplers=["infill"]).sample(logits, [0], Random(0)) == quick
    logits[quick] = logits[ord("e")] = np.log(0.05)
    assert new_chain(samplers=["infill"]).sample(logits, [0], Random(0)) == END


@pytest.mark.filterwarnings("error")
def test_any_values_within_the_limits_give_a_token():
    for chance in map(Random, range(150)):
        options = {name: chance.choice(LIMITS[name][1:]) for name in chance.sample([*LIMITS], 8)}
        order = chance.choices([*SamplingParams.samplers, "infill"], k=12)
        chain = new_chain(**{"dry_multiplier": 1.0, "typical_p": 0.9, "samplers": order} | options)
        logits = chance.choice([theirs.logits_at(0), np.zeros(VOCABULARY), np.full(VOCABULARY, np.nan)])
        for length in 1, 2, 3, 9:
            assert 0 <= chain.sample(logits.astype(np.float32), [97] * length, chance) < VOCABULARY


@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({"dry_base": 3.0, "xtc_threshold": 0.3, "mirostat_tau": 1.0, "top_n_sigma": 0, "min_keep": 1}, True),
        ({"samplers": "xkpmdt", "dry_multiplier": 1.0, "dry_penalty_last_n": 0}, True),
        ({"samplers": "top-k; nucleus, min_p;temp"}, True),
        ({"samplers": "tkpm"}, False),
        ({"samplers": "temp"}, False),
        ({"samplers": []}, False),
        ({"dynatemp_range": 0.1}, False),
    ],
)
def test_samplers_that_are_off_leave_the_work_to_the_device(options, on_device):
    assert resolve_options(options).sampling.runs_on_device == on_device


@pytest.mark.parametrize("bad", [{"samplers": "top_a"}, {"samplers": 1}, {"dry_sequence_breakers": "ab"}])
def test_bad_options_are_refused_by_name(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        resolve_options(bad)


def test_a_file_may_recommend_samplers(capsys):
    keys = {"sequence": "xtc;adaptive_p", "xtc_probability": 0.5, "mirostat": 2}
    options = recommended_options(Metadata({f"general.sampling.{key}": value for key, value in keys.items()}))
    assert options == {"samplers": ["xtc"], "xtc_probability": 0.5, "mirostat": 2}
    assert "adaptive_p" in capsys.readouterr().err


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return WeightFile(Converted("llama3").write(tmp_path_factory.mktemp("samplers")))


def replies(engine, *params, **options):
    requests = [engine.submit(PROMPT[:20], each, max_tokens=12, **options) for each in params]
    while engine.busy:
        engine.step()
    return [request.tokens for request in requests]


def test_the_host_draws_what_the_device_draws(file):
    plain = SamplingParams(seed=3, repeat_penalty=1.3, frequency_penalty=0.2, logit_bias={7: 2.0})
    on_host = replace(plain, typical_p=1 - 1e-9)
    engine = new_engine(file, backend_for(), context=256, spec_type="none")
    ours, expected = (engine.submit(PROMPT, each, max_tokens=12, logprobs=True) for each in (on_host, plain))
    replies(engine)
    assert ours.host_sampler and not expected.host_sampler and ours.tokens == expected.tokens
    assert [each.logprob for each in ours.logprobs] == pytest.approx(
        [e.logprob for e in expected.logprobs], abs=0.01
    )


def test_batches_running_ahead_drafts_and_late_masks_change_no_reply(file):
    params = DRY, PLAIN_PARAMS, MIROSTAT
    engine, drafting = (new_engine(file, backend, context=256) for backend in (PLAIN, DRAFTING))
    expected = [replies(engine, each)[0] for each in params]
    assert len({*map(tuple, expected)}) == 3
    masked = replies(engine, MIROSTAT, grammar=Late(0))
    assert not any(token % 2 for token in masked[0])
    engine._runs_ahead = True
    assert replies(engine, *params) == expected
    assert replies(engine, MIROSTAT, grammar=Late(3)) == masked
    made, texts = [], [PROMPT[:20] + reply for reply in expected]
    drafting._speculation.planner.method = Method(lambda r: made.append(r) or Foresight(texts, r))
    assert replies(drafting, *params) == expected and made[0].accepted > 3


def test_a_failed_step_does_not_move_mirostat(file, monkeypatch):
    engine = new_engine(file, REFERENCE, context=256, spec_type="none")
    (expected,), request = replies(engine, MIROSTAT), engine.submit(PROMPT[:20], MIROSTAT, max_tokens=12)
    while engine.busy:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(engine.runner, "sample", lambda *arguments: 1 / 0)
            engine.step()
        engine.step()
    assert request.tokens == expected
