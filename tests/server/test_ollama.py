"""Ollama's API through its official client. test_router.py has the routes that need several models."""

import json
import math
from unittest.mock import Mock

import pytest
from ollama import ResponseError

from ringlet.errors import InputError
from ringlet.hub.catalog.folder import folder_models
from ringlet.server import ollama_models
from ringlet.server.dialects.ollama_body import ChatBody, keep_alive_seconds
from tests.support.puppet import make_it_say
from tests.support.scripted import CONTEXT, SENTENCE, write_scripted
from tests.support.serving import HELLO, serving
from tests.support.templates import QWEN_XML, WEATHER


def test_chat_and_generate_whole_and_streamed(served):
    whole = served.ollama.chat("Any:latest", HELLO, logprobs=True, top_logprobs=2, options={"num_ctx": 9})
    assert (whole.model, whole.message.content, whole.done_reason) == ("Any:latest", SENTENCE, "stop")
    assert (whole.prompt_eval_count, whole.eval_count, len(whole.logprobs[0].top_logprobs)) == (24, 9, 2)
    *lines, last = served.ollama.generate("any", "Hello", stream=True)
    assert "".join(line.response for line in lines) == SENTENCE
    assert last.done and last.prompt_eval_count == 24 and not any(line.done for line in lines)
    cut = served.ollama.generate("any", "a", raw=True, options={"num_predict": 3})
    assert (cut.response, cut.done_reason) == ("bab", "length")
    assert served.ollama.chat("any", HELLO, options={"stop": [" quick"]}).message.content == "[bold]The"
    assert served.ollama.chat("any").done_reason == served.ollama.generate("any").done_reason == "load"


def test_a_request_streams_unless_it_says_otherwise(served):
    reply = served.post("/api/chat", messages=HELLO, format=None, options=None, tools=None, think=False)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(line)["message"]["content"] for line in reply.text.split("\n")[:-1]) == SENTENCE


def test_format_constrains_the_reply(served):
    assert json.loads(served.ollama.generate("any", "Hi", format={"const": [7]}).response) == [7]
    assert (
        served.ollama.chat("any", HELLO, format="json", options={"num_predict": 3}).message.content[0] == "{"
    )


def test_thinking_and_calls(tmp_path, monkeypatch):
    call = "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
    with serving(write_scripted(tmp_path / "qwen.gguf", {"tokenizer.chat_template": QWEN_XML})) as served:
        assert "thinking" in served.ollama.show("any").capabilities
        make_it_say(
            monkeypatch, served.service.model.tokenizer.encode(f"Hm.\n</think>\n\nLooking.\n\n{call}")
        )
        whole = served.ollama.chat("any", HELLO, tools=[WEATHER], think=True).message
        pieces = [line.message for line in served.ollama.chat("any", HELLO, tools=[WEATHER], stream=True)]
        for messages in [whole], pieces:
            texts = ["".join(getattr(m, name) or "" for m in messages) for name in ("thinking", "content")]
            calls = [(c.function.name, c.function.arguments) for m in messages for c in m.tool_calls or ()]
            assert (texts, calls) == (["Hm.", "Looking."], [("weather", {"city": "Paris"})])
        make_it_say(monkeypatch, list(b"Sunny"))
        history = [*HELLO, whole, {"role": "tool", "tool_name": "weather", "content": "sun"}]
        assert served.ollama.chat("any", history, think=False).message.content == "Sunny"


def test_a_result_finds_its_call_by_name_or_in_order():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgh"]
    results = [{"role": "tool", "tool_name": "h"}, {"role": "Tool"}, {"role": "tool"}]
    called, *turns = ChatBody(messages=[{"role": "assistant", "tool_calls": calls}, *results]).turns()
    names = {call["id"]: call["function"]["name"] for call in called["tool_calls"]}
    assert [names[turn["tool_call_id"]] for turn in turns] == ["h", "f", "g"]


def test_a_long_chat_loses_its_oldest_turns_but_not_its_system_message(served):
    system = [{"role": "system", "content": "Obey."}]
    turn = [{"role": "user", "content": "x" * 700}, {"role": "assistant", "content": "Yes."}]
    long, fitting = (served.ollama.chat("any", system + count * turn + HELLO) for count in (5, 2))
    assert long.prompt_eval_count == fitting.prompt_eval_count > 1400
    assert served.post("/api/chat", messages=5 * turn + HELLO, truncate=False).status_code == 400


def test_the_model_is_described(served):
    (listed,), (running,) = served.ollama.list().models, served.ollama.ps().models
    assert (listed.model, listed.details.family) == ("test", "llama")
    assert (listed.size, running.size_vram) == (served.service.model.path.stat().st_size, 0)
    assert served.ollama.show("any").modelinfo["llama.context_length"] == running.context_length == CONTEXT


@pytest.mark.parametrize(
    ("ask", "status", "cause"),
    [
        (lambda client: client.embed("any", "a"), 400, "cannot embed"),
        (lambda client: client.embeddings("any", "a"), 400, "cannot embed"),
        (lambda client: client.pull("a/b"), 501, "with no model"),
        (lambda client: client.generate("any", "a", images=[b"png"], raw=True), 400, "images needs the chat"),
        (lambda client: client.generate("any", "a", context=[1]), 400, "context is not"),
        (lambda client: client.generate("any", "a", template="{{ .System }}"), 400, "template is not"),
        (lambda client: client.generate("any", "a", suffix="b"), 501, "fill-in-the-middle"),
    ],
)
def test_what_is_missing_is_refused_by_name(served, ask, status, cause):
    with pytest.raises(ResponseError) as caught:
        ask(served.ollama)
    assert caught.value.status_code == status and cause in caught.value.error


def test_keep_alive():
    given = {0: 0, 1.5: 1.5, "0": 0, "1h30m": 5400, "250ms": 0.25, -1: math.inf, "-1m": math.inf, None: None}
    assert {value: keep_alive_seconds(value) for value in given} == given
    for wrong in "1d", "", "m", [1]:
        with pytest.raises(InputError):
            keep_alive_seconds(wrong)


def test_a_listing_reads_each_folder_once(tmp_path, monkeypatch):
    for name in "a", "b", "c", "mmproj-b":
        (tmp_path / f"{name}.gguf").touch()
    monkeypatch.setattr(ollama_models, "scan_folders", scan := Mock(wraps=ollama_models.scan_folders))
    listed = ollama_models.listings(folder_models(tmp_path))
    assert [each["name"] for each in listed if "vision" in each["capabilities"]] == ["b"]
    assert (len(listed), scan.call_count) == (3, 1)
