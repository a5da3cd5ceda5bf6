"""Each API through its official client, on the scripted model."""

import math

import anthropic
import openai
import pytest

from ringlet.text import TokenLimit
from tests.support.scripted import CONTEXT, SENTENCE, SENTENCE_IDS, VOCABULARY
from tests.support.serving import HELLO, events
from tests.support.vocabularies import END, START

PIXEL = "data:image/png;base64,AAAA"


def test_chat_whole_and_streamed(served):
    create = served.openai.chat.completions.create
    whole = create(model="any", messages=[{"role": "user", "content": "Fresh"}], n=2)
    assert [(c.message.content, c.finish_reason) for c in whole.choices] == [(SENTENCE, "stop")] * 2
    *chunks, totals = create(
        model="any",
        messages=[{"role": "user", "content": "Fresh"}],
        stream=True,
        stream_options={"include_usage": True},
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == SENTENCE
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (totals.usage.prompt_tokens, totals.usage.completion_tokens) == (24, len(SENTENCE_IDS))
    assert totals.usage.prompt_tokens_details.cached_tokens == totals.timings["cache_n"] == 23


def test_cache_prompt_false_reads_everything_again(served):
    for _ in range(2):
        reply = served.post("/v1/completions", prompt="again\n", cache_prompt=False).json()
    assert reply["timings"]["cache_n"] == 0


@pytest.mark.parametrize("bias", [{"120": -100}, [[120, False]], [[121, 50.5]]])
def test_logit_bias_in_both_spellings(served, bias):
    reply = served.post("/v1/completions", prompt="?", max_tokens=9, temperature=0, logit_bias=bias).json()
    assert reply["choices"][0]["text"] == "y" * 9


@pytest.mark.parametrize("bias", [{"x": 1}, {"99999": 1}, [[120]], [[1.5, 1]], {"120": 1e9}])
def test_a_bad_logit_bias_is_a_400(served, bias):
    assert served.post("/v1/completions", prompt="?", max_tokens=1, logit_bias=bias).status_code == 400


def test_drafts_are_counted_and_each_token_has_its_score(served):
    params = {"prompt": "ab" * 20 + "a", "max_tokens": 20, "temperature": 0, "logprobs": 1}
    reply = served.post("/v1/completions", **params).json()
    assert reply["timings"]["draft_n"] == reply["timings"]["draft_n_accepted"] > 10
    assert reply["choices"][0]["logprobs"]["tokens"] == list("ba" * 10)


def test_no_part_of_a_stop_string_or_of_a_character_is_sent(served):
    def streamed(**params):
        text = served.post("/v1/chat/completions", messages=HELLO, stream=True, **params).text
        return "".join(event["choices"][0]["delta"].get("content", "") for event in events(text))

    assert streamed(stop="ck bro") == "[bold]The qui"
    assert streamed(max_completion_tokens=6) == SENTENCE.removesuffix("🦊.")


def test_a_padding_token_is_never_drawn(served):
    assert served.post("/v1/completions", prompt="!", temperature=1).json()["choices"][0]["text"] == "."


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_batches_of_text_and_ids(served):
    reply = served.openai.completions.create(model="any", prompt=[[97], [98]], max_tokens=3, echo=True)
    assert [(c.text, c.finish_reason) for c in reply.choices] == [("abab", "length"), ("baba", "length")]
    text = served.post("/v1/completions", prompt=["a", "\n"], max_tokens=2, stream=True).text
    choices = [event["choices"][0] for event in events(text)]
    assert ["".join(c["text"] for c in choices if c["index"] == i) for i in (0, 1)] == [
        "ba",
        "[bold]The quick",
    ]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_the_logprobs_of_the_prompt(served, max_tokens):
    body = {"prompt": "?yx", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    logprobs = served.post("/v1/completions", **body).json()["choices"][0]["logprobs"]
    x = -math.log1p(math.exp(-0.5))
    assert logprobs["tokens"] == [*"?yxx"][: 3 + max_tokens]
    assert logprobs["token_logprobs"] == pytest.approx([None, x - 0.5, x, x][: 3 + max_tokens], abs=0.02)
    assert list(logprobs["top_logprobs"][1]) == ["x", "y"]
    assert logprobs["text_offset"][:3] == [0, 1, 2]


def test_streamed_logprobs_cover_every_token(served):
    chunks = served.openai.chat.completions.create(
        model="any", messages=HELLO, logprobs=True, top_logprobs=2, stream=True
    )
    entries = [e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == SENTENCE
    assert all(e.top_logprobs[0].logprob == e.logprob > e.top_logprobs[1].logprob for e in entries)


def test_a_seed_repeats_and_its_choices_differ(served):
    def texts():
        reply = served.post("/v1/completions", prompt="?", n=2, seed=3, max_tokens=30).json()
        return [choice["text"] for choice in reply["choices"]]

    first = texts()
    assert texts() == first
    assert first[0] != first[1]


def test_responses_whole_and_streamed(served):
    whole = served.openai.responses.create(model="any", input="Hello", instructions="Be brief.")
    assert (whole.output_text, whole.status) == (SENTENCE, "completed")
    with served.openai.responses.stream(model="any", input=HELLO) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == SENTENCE
    cut = served.openai.responses.create(model="any", input="Hello", max_output_tokens=1)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_messages_whole_and_streamed(served):
    messages, params = served.anthropic.messages, {"model": "any", "messages": HELLO, "system": "Be brief."}
    whole = messages.create(**params, max_tokens=99)
    assert (whole.content[0].text, whole.stop_reason) == (SENTENCE, "end_turn")
    with messages.stream(**params, max_tokens=99, stop_sequences=["brown"]) as stream:
        assert "".join(stream.text_stream) == "[bold]The quick "
        final = stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence, final.usage.input_tokens) == ("stop_sequence", "brown", 1)
    assert messages.count_tokens(**params).input_tokens == final.usage.cache_read_input_tokens + 1
    assert served.anthropic.beta.messages.create(**params, max_tokens=1).stop_reason == "max_tokens"


def test_claude_codes_changing_first_line_does_not_defeat_the_cache(served):
    for stamp in "1a2b3", "9f8e7":
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};", "You are an agent."]
        system = [{"type": "text", "text": line} for line in lines]
        reply = served.anthropic.messages.create(model="any", messages=HELLO, system=system, max_tokens=1)
    assert reply.usage.input_tokens == 1


def test_an_image_becomes_a_remark_even_in_a_tool_result(served, monkeypatch):
    prompts, submit = [], served.service.worker.submit
    monkeypatch.setattr(
        served.service.worker, "submit", lambda job: (prompts.append(job.tasks[0]), submit(job))
    )
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": PIXEL}],
    }
    part = {"type": "image_url", "image_url": {"url": PIXEL}}
    replies = [
        served.post("/v1/messages", messages=[{"role": "user", "content": [result]}]),
        served.post("/v1/responses", input=[output]),
        served.post("/v1/chat/completions", messages=[{"role": "user", "content": [part]}], stream=True),
        served.post("/api/generate", prompt="a", images=["AAAA"]),
    ]
    for reply, task in zip(replies, prompts, strict=True):
        assert reply.status_code == 200 and reply.text.count("A picture was left out") == 1
        assert "An image was left out" in served.service.model.tokenizer.decode(task.prompt.ids)


def test_an_overflow_is_worded_as_agents_expect(served):
    messages = [{"role": "user", "content": "z" * (CONTEXT - 19)}]
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}") as refusal:
        served.openai.chat.completions.create(model="any", messages=messages, stream=True)
    assert (refusal.value.code, refusal.value.body["n_prompt_tokens"]) == (
        "context_length_exceeded",
        CONTEXT,
    )
    with pytest.raises(
        anthropic.BadRequestError, match=f"too long: {CONTEXT} tokens > {CONTEXT - 1} maximum"
    ):
        served.anthropic.messages.create(model="any", messages=messages, max_tokens=1)


def test_a_huge_prompt_is_refused_without_being_counted_to_its_end(served):
    text = "z" * 999 + "\n"
    messages = [{"role": "user", "content": text * 1000}]
    for path, body in ("chat/completions", {"messages": messages}), ("completions", {"prompt": text * 1000}):
        error = served.post(f"/v1/{path}", **body).json()["error"]
        assert (error["code"], error["n_ctx"]) == ("context_length_exceeded", CONTEXT)
        assert CONTEXT < error["n_prompt_tokens"] < 200_000


def test_counting_has_a_limit_of_its_own(served, monkeypatch):
    monkeypatch.setattr("ringlet.server.queries.COUNTING_LIMIT", TokenLimit(2 * CONTEXT))
    for length, status in (CONTEXT + 1, 200), (2 * CONTEXT + 1, 400):
        messages = [{"role": "user", "content": "z" * length}]
        assert served.post("/v1/messages/count_tokens", messages=messages).status_code == status
        assert served.post("/tokenize", content="z" * length).status_code == status


def test_the_small_routes(served):
    (model,) = served.openai.models.list()
    assert (model.id, model.context_length) == ("test", CONTEXT)
    assert served.http.get("/props").json()["default_generation_settings"]["n_ctx"] == CONTEXT
    assert served.post("/tokenize", content="a<|im_end|>").json() == {"tokens": [97, END]}
    assert len(served.post("/tokenize", content="<|im_end|>", parse_special=False).json()["tokens"]) == 10
    assert served.post("/tokenize", content="é", with_pieces=True).json()["tokens"][0] == {
        "id": 195,
        "piece": [195],
    }
    assert served.post("/detokenize", tokens=[START, 97]).json() == {"content": "<|im_start|>a"}
    assert served.post("/detokenize", tokens=[VOCABULARY]).status_code == 400
    assert served.prompt_for(HELLO) == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert "ringlet_pages 35.0" in served.http.get("/metrics").text
