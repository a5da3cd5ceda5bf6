"""An agent's twenty turns on a recurrent model, and the soak benchmark's short form."""

import pytest

from benchmarks.soak import read_metrics, soak
from ringlet.engine.kv_cache.prefix_cache import MIN_CHECKPOINT_GAP
from tests.support.engines import empty
from tests.support.kernels import EXHAUSTIVE
from tests.support.model_files import Converted, rewritten
from tests.support.serving import serving
from tests.support.templates import QWEN_XML


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    return rewritten(
        Converted("qwen35").write(folder), folder / "chat.gguf", {"tokenizer.chat_template": QWEN_XML}
    )


def test_twenty_turns_read_little_more_than_their_new_tokens(recurrent):
    """The template drops each turn's thinking. Two slots send most checkpoints to the host."""
    with serving(recurrent, context=4096, sequences=2) as served:

        def ask(messages, **params):
            body = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 5} | params
            return served.post("/v1/chat/completions", messages=messages, **body).json()

        def logprobs(reply):
            return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]

        messages, before = [{"role": "system", "content": "You are an agent. " * 4}], 0
        for turn in range(20):
            messages.append({"role": "user", "content": f"This is step {turn} of the work."})
            reply = ask(messages)
            total = reply["usage"]["prompt_tokens"]
            assert reply["timings"]["prompt_n"] <= total - before + MIN_CHECKPOINT_GAP
            if turn == 10:
                messages[-1]["content"] = messages[-1]["content"].replace("step", "part")
                reply = ask(messages)
                assert reply["timings"]["prompt_n"] <= total - before + MIN_CHECKPOINT_GAP
            if turn in (10, 19):
                assert logprobs(reply) == pytest.approx(logprobs(ask(messages, cache_prompt=False)), abs=0.02)
            before = total
            messages.append({"role": "assistant", "content": "Done.", "reasoning_content": "Hm."})
            ask([{"role": "user", "content": f"{turn}: give this conversation a title."}])


@pytest.mark.parametrize("device", ["cpu", pytest.param("webgpu", marks=EXHAUSTIVE)])
def test_a_short_soak_leaves_every_page_and_slot_free(recurrent, device, request):
    request.getfixturevalue(f"{device}_backend")
    with serving(recurrent, context=256, sequences=8, engine={"device": device}) as served:
        outcomes, _ = soak(served.url, requests=100, clients=16)
        assert outcomes.keys() == {"answered", "cancelled", "refused"}
        assert read_metrics(served.http)["cached_tokens_total"] > 0
        engine = served.service.model.driver.open_engine()
        empty(engine._scheduler.cache)
        left = engine.occupancy()
        assert (left.pages_free, left.slots_free) == (left.pages, left.slots)
