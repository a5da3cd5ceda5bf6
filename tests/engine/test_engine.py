import numpy as np
import pytest
import torch

from benchmarks import synth_gguf
from ringlet import DeviceError, InputError, ModelError
from ringlet.backends.reference.backend import REFERENCE
from ringlet.check.harness.case import relative_error
from ringlet.config import CACHE_TYPE_NAMES
from ringlet.engine import LogitsParams, SamplingParams
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.quant.cache_types import CACHE_TYPES
from ringlet.weights import WeightFile
from tests.support.engines import backend_for, configured, logits_of, new_engine, new_plan
from tests.support.model_files import PROMPT, Converted, mean_kl

SEEDED = SamplingParams(seed=1, repeat_penalty=1.2)
PROMPTS = [PROMPT[:60], PROMPT[5:66], PROMPT[9:71]]  # their replies cross into a second page


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return WeightFile(Converted("qwen35").write(tmp_path_factory.mktemp("engine")))


def replies(engine, prompts, between_steps=lambda: None):
    requests = [engine.submit(prompt, SEEDED, max_tokens=8) for prompt in prompts]
    while engine.busy:
        engine.step()
        between_steps()
    return [request.tokens for request in requests]


@pytest.fixture(scope="module")
def cold(file):
    return [replies(new_engine(file, REFERENCE, context=128), [prompt])[0] for prompt in PROMPTS]


def test_no_state_leaks_between_requests_in_turn_or_together(file, cold):
    engine = new_engine(file, REFERENCE, context=128)
    assert [replies(engine, [prompt])[0] for prompt in PROMPTS] == cold
    assert replies(engine, PROMPTS * 6) == cold * 6  # more than the pages hold


def test_logits_between_steps_disturb_no_reply(file, cold):
    engine = new_engine(file, REFERENCE, context=128)
    assert replies(engine, PROMPTS[:1], lambda: engine.logits([1, 2, 3])) == cold[:1]


def test_logits_preempt_nobody_and_leave_the_prefix_cache(file, cold):
    engine = new_engine(file, REFERENCE, context=512)
    engine.run_until_done(engine.submit(PROMPTS[1], SEEDED, max_tokens=1, boundaries=[40]))
    running = engine.submit(PROMPTS[0], SEEDED, max_tokens=8)
    engine.step()
    computed = running.num_computed_tokens
    engine.logits(PROMPT)
    assert running.num_computed_tokens > computed and len(running.tokens) > 1
    engine.run_until_done(again := engine.submit(PROMPTS[1], SEEDED, max_tokens=8, boundaries=[40]))
    assert again.num_cached_tokens >= 40
    assert (running.tokens, again.tokens) == (cold[0], cold[1])


def test_logits_are_the_same_in_chunks_and_from_any_first_row(file):
    ids, whole = PROMPT * 4, new_engine(file, REFERENCE, context=512)
    engine, runs = new_engine(file, REFERENCE, context=512, max_prefill_tokens=128), []
    engine.run_until_done(engine.submit_logits(ids, LogitsParams(100, runs.append)))
    assert len(runs) > 2
    assert relative_error(logits_of(whole, ids)[100:], torch.from_numpy(np.concatenate(runs))) < 1e-4


def test_a_step_that_is_cut_short_loses_nothing(file, cold, monkeypatch):
    engine = new_engine(file, REFERENCE, context=128)
    request = engine.submit(PROMPTS[0], SEEDED, max_tokens=8)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(DeviceError, match="ran out of memory"):
        patch.setattr(ModelRunner, "sample", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError()))
        engine.step()
    while engine.busy:
        engine.step()
    assert request.tokens == cold[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_runs_ahead_draws_what_its_logits_say(file):
    engine = new_engine(file, backend_for("cuda"), context=128)
    requests = [engine.submit(prompt, SamplingParams(temperature=0), max_tokens=20) for prompt in PROMPTS * 6]
    while engine.busy:
        engine.step()
    for prompt, request in zip(PROMPTS * 6, requests, strict=True):
        logits = logits_of(engine, prompt + request.tokens)[len(prompt) - 1 : -1]
        assert len(request.tokens) == 20
        assert (logits.amax(1) - logits[range(20), request.tokens]).max() < 0.01 * logits.std()


def test_the_context_bounds_prompt_and_reply(file):
    engine = new_engine(file, REFERENCE, context=64)
    assert [len(reply) for reply in replies(engine, [PROMPT[:60], PROMPT[:63]])] == [4, 1]
    with pytest.raises(InputError, match="64 tokens, and the context of 64 has room for 63"):
        engine.submit(PROMPT[:64], SEEDED)


def test_cache_types_shrink_the_cache_at_a_small_cost(file):
    packed = configured(REFERENCE, cache_type_k="q8_0", cache_type_v="q5_1")
    assert (
        new_plan(file, packed).stages[0].page_bytes / new_plan(file, REFERENCE).stages[0].page_bytes
        == (8.5 + 6) / 64
    )
    assert (
        0
        < mean_kl(
            *(logits_of(new_engine(file, device, context=128), PROMPT) for device in (REFERENCE, packed))
        )
        < 2e-4
    )
    assert tuple(CACHE_TYPES) == CACHE_TYPE_NAMES


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    path = tmp_path_factory.mktemp("budget") / "model.gguf"
    synth_gguf.write(path, synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 0, 0)
    return WeightFile(path)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"blk.3.attn_norm.bias": (256,)}, "the tensor 'blk.3.attn_norm.bias'"),
        ({"blk.0.ssm_a": (1, 6)}, r"blk.0.ssm_a in the shape \(1, 6\)"),
    ],
)
def test_a_tensor_that_does_not_belong_is_named(synthetic, shapes, message, monkeypatch):
    monkeypatch.setattr(synthetic, "shapes", synthetic.shapes | shapes)
    with pytest.raises(ModelError, match=message):
        new_plan(synthetic, REFERENCE)
