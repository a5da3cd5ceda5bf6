"""Each field of a request works, is refused by name, or is logged."""

import json
import threading

import pytest

from ringlet.llm.driver import Driver
from ringlet.server.dialects import DIALECTS, unused_fields
from ringlet.server.dialects.completions import TextOffsets
from ringlet.server.dialects.messages import Message
from ringlet.server.dialects.request import schema_format
from ringlet.server.dialects.responses_body import ResponsesBody
from tests.support.scripted import CONTEXT, SENTENCE
from tests.support.serving import HELLO, events, serving
from tests.support.vocabularies import END, START

CHAT = "/v1/chat/completions"


@pytest.fixture
def logged(caplog):
    unused_fields._log_once.cache_clear()
    return lambda: [record.args[1] for record in caplog.records if "left out" in record.msg]


def text_of(reply):
    (choice,) = reply.json()["choices"]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def test_ignore_eos_beats_a_bias_towards_the_end(served):
    body = {"messages": HELLO, "logit_bias": {str(END): 100}, "max_tokens": 6}
    counts = [
        served.post(CHAT, **body, ignore_eos=on).json()["usage"]["completion_tokens"] for on in (False, True)
    ]
    assert counts == [0, 6]


def test_other_servers_names_work(served):
    def completed(**fields):
        return served.post("/v1/completions", prompt="?", max_tokens=4, temperature=0, **fields)

    assert (text_of(completed()), text_of(completed(repetition_penalty=2))[:2]) == ("xxxx", "xy")
    assert text_of(completed(stop_token_ids=[ord("x")])) == ""
    assert len(completed(n_cmpl=2).json()["choices"]) == 2
    assert served.prompt_for(HELLO, add_generation_prompt=False).endswith("Hello<|im_end|>\n")
    begun = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert served.prompt_for(begun, continue_final_message=True).endswith("Hi")
    assert served.prompt_for(begun, continue_final_message=False).endswith("assistant\n")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO}),
        ("/v1/messages", {"messages": HELLO}),
        ("/v1/responses", {"input": HELLO}),
        ("/v1/completions", {"prompt": "\n"}),
        ("/completion", {"prompt": "\n"}),
        ("/api/chat", {"messages": HELLO, "stream": False}),
    ],
)
def test_every_dialect_takes_the_further_samplers(served, logged, path, body):
    """The bias makes "!" a second choice, which only XTC takes. A full stop follows it."""
    fields = {"logit_bias": {str(ord("!")): 39}, "temperature": 0, "xtc_probability": 1, "max_tokens": 1}
    for order, wanted in (["top_k", "adaptive_p", "xtc", "temperature"], True), ("kt", False):
        given = fields | {"samplers": order}
        reply = served.post(path, **body, **{"options": given} if path == "/api/chat" else given)
        assert ('"!"' in reply.raise_for_status().text) == wanted
    assert logged() == ["adaptive_p"]


def test_dry_reads_its_breakers_in_the_text(served):
    def completed(**fields):
        body = {"prompt": "aba", "max_tokens": 4, "temperature": 0, "dry_multiplier": 99}
        return text_of(served.post("/v1/completions", **body, **fields))

    assert completed(dry_sequence_breakers=["b"]) == "baba" != completed()


def test_a_whole_number_may_have_a_point(served):
    reply = served.post("/v1/completions", prompt=[97.0], max_tokens=4.0, top_k=1.0, seed=1.0, n=1.0)
    assert text_of(reply) == "baba"
    assert (
        served.post("/v1/responses", input="Hi", max_output_tokens=2.0).json()["usage"]["output_tokens"] == 2
    )
    for wrong in 4.5, True, "4":
        assert served.post("/v1/completions", prompt="a", max_tokens=wrong).status_code == 400


@pytest.mark.parametrize("name", unused_fields.REFUSALS)
def test_a_field_whose_loss_would_falsify_the_answer_is_refused_by_name(served, name):
    assert f"{name} is not supported" in served.post(CHAT, messages=HELLO, **{name: {"a": 1}}).text
    assert served.post(CHAT, messages=HELLO, max_tokens=0, **{name: None}).status_code == 200


def test_other_unused_fields_and_hosted_tools_are_logged_once(served, logged):
    harmless = {
        "model": "m",
        "user": "u",
        "best_of": 1,
        "modalities": ["text"],
        "top_a": 0,
        "max_tokens": 0,
    }
    for _ in range(2):
        assert served.post(CHAT, messages=HELLO, tfs_z=0.8, **harmless).status_code == 200
    served.post(CHAT, messages=HELLO, max_tokens=0, tools=[{"type": "browser"}])
    served.post("/v1/messages", messages=HELLO, max_tokens=0, tools=[{"type": "bash_1", "name": "bash"}])
    served.post("/v1/responses", input=[*HELLO, {"type": "web_search_call"}], tools=[{"type": "web_search"}])
    assert sorted(logged()) == ["bash", "browser", "tfs_z", "web_search", "web_search_call"]


def test_what_other_services_write_in_a_known_field_is_logged(served, logged):
    listing = {"type": "mcp_list_tools", "tools": [{"name": "f", "input_schema": {}}]}
    assert served.post("/v1/responses", input=[listing, *HELLO], max_output_tokens=0).status_code == 200
    assert served.post(CHAT, messages=HELLO, max_tokens=0, reasoning_format="parsed").status_code == 200
    assert logged() == ["mcp", "parsed"]


def test_no_part_of_a_history_is_lost():
    result = Message(role="user", content=[{"type": "tool_result", "content": {"sky": "blue"}}])
    assert [turn["content"] for turn in result.to_template()] == ['{"sky": "blue"}']
    thoughts = [{"type": "reasoning", "content": [{"text": text}]} for text in "AB"]
    assert ResponsesBody(input=thoughts).messages()[0]["reasoning_content"] == "A\n\nB"


def test_a_field_that_a_dialect_reads_is_harmless_only_if_the_others_need_not():
    read = {name for each in DIALECTS.values() for name in each.body_model.model_fields}
    assert unused_fields.HARMLESS & read == {"model", "store"}


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_a_reference_to_a_stored_item_is_refused(served, item):
    reply = served.post("/v1/responses", input=[*HELLO, item])
    assert reply.status_code == 400 and "item_reference" in reply.text


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "Words"}}, "T\nWords"),
        ({"type": "document", "source": {"type": "content", "content": [{"text": "Words"}]}}, "Words"),
        (
            {"type": "search_result", "source": "S", "title": "T", "content": [{"text": "Words"}]},
            "T\nS\nWords",
        ),
        ({"type": "tool_reference", "tool_name": "weather"}, "weather"),
    ],
)
@pytest.mark.parametrize("in_result", [False, True])
def test_parts_that_hold_text_reach_the_model(served, part, text, in_result):
    content = [{"type": "tool_result", "tool_use_id": "1", "content": [part]} if in_result else part]
    dialect = DIALECTS["/v1/messages"]({"messages": [{"role": "user", "content": content}]}, "test")
    assert [message["content"] for message in dialect.to_request().messages] == [text]


def test_text_offsets_count_characters_of_the_text(served):
    def offsets(**body):
        reply = served.post("/v1/completions", logprobs=0, echo=True, **body).json()
        return reply["choices"][0]["logprobs"]["text_offset"]

    assert offsets(prompt="😎 a", max_tokens=0) == [0, 0, 0, 0, 1, 2]
    fox = 2 + SENTENCE.index("🦊")
    assert offsets(prompt="é\n")[-5:] == [fox] * 4 + [fox + 1]
    assert offsets(prompt="a", max_tokens=2, logit_bias={str(START): 100}) == [0, 1, 1]
    counter = TextOffsets()
    assert counter.add_prompt([b"<s>", b" a", b" b"], len("a b")) == [0, 0, 1]
    assert [*map(counter.add, [b"\xf0", b"\x9f", b"x", b"y"])] == [3, 3, 4, 5]


def test_a_responses_stream_fails_with_the_code_that_codex_matches(served):
    for text in "x" * CONTEXT, "x " * 40_000:  # The second is cut short by the tokenizer.
        last = events(served.post("/v1/responses", input=text, stream=True).text)[-1]
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )
        assert served.post("/v1/responses", input=text).status_code == 400


def test_the_servers_defaults_apply_until_a_request_has_its_own(scripted_file):
    options = {"logit_bias": {ord("x"): -100.0}, "stop": ["yyy"], "max_tokens": 4, "temperature": 0}
    with serving(scripted_file, options=options, constraint={"grammar": 'root ::= "z" [xy?]+'}) as served:

        def completed(**fields):
            return text_of(served.post("/v1/completions", prompt="?", **fields))

        assert (
            text_of(served.post(CHAT, messages=HELLO, response_format={"type": "text"}))[0]
            == completed()[0]
            == "z"
        )
        assert json.loads(completed(json_schema={"const": 7})) == 7
        assert completed(grammar="root ::= [xy]+") == ""
        assert completed(grammar="root ::= [xy]+", stop=["q"]) == "yyyy"


@pytest.mark.parametrize(
    "default",
    [
        {"constraint": {"grammar": "root ::= ("}},
        {"constraint": {"response_format": schema_format({"type": 5})}},
        {"options": {"logit_bias": {9999: 1}}},
    ],
)
def test_a_default_that_would_fail_every_request_stops_the_start(scripted_file, default):
    with pytest.raises(ValueError), serving(scripted_file, **default):
        pass


@pytest.mark.parametrize("end_bias", [-100, 100], ids=["a token", "an empty reply"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_return_progress_reports_the_prompt_before_the_first_token(served, monkeypatch, path, end_bias):
    """Each step waits for the client to have heard of the one before it."""
    text, steps, advance = "p" * 1200, threading.Semaphore(1), Driver.advance
    monkeypatch.setattr(Driver, "advance", lambda driver: steps.acquire(timeout=120) and advance(driver))
    body = {"stream": True, "return_progress": True, "max_tokens": 1, "cache_prompt": False}
    body |= {"messages": [{"role": "user", "content": text}]} if "chat" in path else {"prompt": text}
    body["logit_bias"], reports = {str(END): end_bias}, []
    with served.http.stream("POST", path, json=body) as response:
        for line in response.iter_lines():
            if "prompt_progress" in line:
                reports += [event["prompt_progress"] for event in events(line)]
                steps.release()
    read = [report["processed"] for report in reports]
    assert read[:2] == [512, 1024] and read[-1] == reports[0]["total"] >= 1200
