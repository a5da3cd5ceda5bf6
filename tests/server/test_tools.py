"""Thinking and calls through each official client, and through Python."""

import json
from dataclasses import replace

import pytest

import ringlet
from ringlet.server.dialects.responses import Responses
from ringlet.text.grammar_matcher import GrammarMatcher
from tests.support.puppet import make_it_say
from tests.support.scripted import write_scripted
from tests.support.serving import HELLO, events, serving
from tests.support.templates import QWEN_XML, WEATHER

CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
REPLY = f"Hm.\n</think>\n\nLooking.\n\n{CALL.format('Paris')}\n{CALL.format('Oslo')}"
ARGUMENTS = [{"city": "Paris"}, {"city": "Oslo"}]
PARAMETERS = WEATHER["function"]["parameters"]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_scripted(
        tmp_path_factory.mktemp("tools") / "qwen.gguf", {"tokenizer.chat_template": QWEN_XML}
    )


@pytest.fixture(scope="module")
def served(file):
    with serving(file) as served:
        yield served


@pytest.fixture
def say(served, monkeypatch):
    return lambda text: make_it_say(monkeypatch, served.service.model.tokenizer.encode(text))


def test_chat(served, say):
    say(REPLY)
    params = {"model": "any", "messages": HELLO, "tools": [WEATHER]}
    with served.openai.chat.completions.stream(**params) as stream:
        streamed = stream.get_final_completion()
    for reply in streamed, served.openai.chat.completions.create(**params):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Looking.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert reply.choices[0].finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    prompt = served.prompt_for([*HELLO, message.to_dict(), result])
    assert f"Hm.\n</think>\n\nLooking.{CALL.format('Paris')}" in prompt


@pytest.mark.parametrize(
    ("name", "content", "reasoning"),
    [
        ("deepseek", "Hi", "Hm."),
        ("deepseek-legacy", "<think>\nHm.\n</think>\n\nHi", "Hm."),
        ("none", "<think>\nHm.\n</think>\n\nHi", None),
    ],
)
def test_the_reasoning_format_places_the_thinking(served, say, monkeypatch, name, content, reasoning):
    monkeypatch.setattr(served.service, "config", replace(served.service.config, reasoning_format=name))
    say("Hm.\n</think>\n\nHi")
    with served.openai.chat.completions.stream(model="any", messages=HELLO) as stream:
        streamed = stream.get_final_completion()
    for reply in streamed, served.openai.chat.completions.create(model="any", messages=HELLO):
        message = reply.choices[0].message
        assert (message.content, getattr(message, "reasoning_content", None)) == (content, reasoning)


def test_a_last_message_of_the_assistants_is_continued_unless_turned_off(served, monkeypatch):
    messages = [*HELLO, {"role": "assistant", "content": "Once upon"}]
    assert served.prompt_for(messages).endswith("</think>\n\nOnce upon")
    monkeypatch.setattr(served.service, "config", replace(served.service.config, prefill_assistant=False))
    assert served.prompt_for(messages).endswith("Once upon<|im_end|>\n<|im_start|>assistant\n<think>\n")


def test_the_token_limit_inside_a_call_is_length(served, say):
    say(REPLY)
    limit = len(served.service.model.tokenizer.encode(REPLY.partition("ris")[0]))
    params = {"model": "any", "messages": HELLO, "max_tokens": limit}
    (choice,) = served.openai.chat.completions.create(**params, tools=[WEATHER]).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == (
        "length",
        '{"city": "Pa',
    )
    reply = served.anthropic.messages.create(
        **params, tools=[{"name": "weather", "input_schema": PARAMETERS}]
    )
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", {})


def test_messages(served, say):
    say(REPLY)
    tools = [
        {"name": "weather", "input_schema": PARAMETERS},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    params = {"model": "any", "max_tokens": 999, "tools": tools}
    with served.anthropic.messages.stream(messages=HELLO, **params) as stream:
        streamed = stream.get_final_message()
    for reply in streamed, served.anthropic.messages.create(messages=HELLO, **params):
        thinking, text, *calls = reply.content
        assert (thinking.thinking, text.text, [call.input for call in calls]) == (
            "Hm.",
            "Looking.",
            ARGUMENTS,
        )
        assert reply.stop_reason == "tool_use"
    say("Sunny.")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"} for call in calls]
    history = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    answer = served.anthropic.messages.create(messages=history, thinking={"type": "disabled"}, **params)
    assert [block.text for block in answer.content] == ["Sunny."]
    assert answer.usage.cache_read_input_tokens > reply.usage.cache_read_input_tokens + len("Hm.Looking.")


def test_responses_flatten_namespaces_and_skip_hosted_tools(served, say):
    say(REPLY.replace("=weather", "=maps__weather"))
    function = {"type": "function", "name": "weather", "parameters": PARAMETERS}
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "maps", "description": "", "tools": [function]},
    ]
    with served.openai.responses.stream(model="any", input="Hello", tools=tools) as stream:
        items = [event.item for event in stream if event.type == "response.output_item.done"]
    whole = served.openai.responses.create(model="any", input="Hello", tools=tools)
    for thinking, text, *calls in items, whole.output:
        assert (thinking.content[0].text, text.content[0].text) == ("Hm.", "Looking.")
        assert [(c.namespace, c.name, json.loads(c.arguments)) for c in calls] == [
            ("maps", "weather", a) for a in ARGUMENTS
        ]
    say("Sunny.")
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "sunny"}
    history = [*HELLO, *whole.output, result]
    answer = served.openai.responses.create(
        model="any", input=history, tools=tools, reasoning={"effort": "none"}
    )
    assert answer.output_text == "Sunny."
    assert answer.usage.input_tokens_details.cached_tokens > whole.usage.input_tokens + len("Hm.Looking.")


def test_a_completion_takes_a_grammar(served):
    reply = served.post("/v1/completions", prompt="a", grammar='root ::= "no" [0-9]').json()
    assert reply["choices"][0]["text"][:-1] == "no"


def test_python_has_the_same(file, say):
    say(REPLY)
    with ringlet.load(file, device="cpu") as model:
        reply = model.chat(HELLO, tools=[WEATHER])
        assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Looking.", "tool_calls")
        assert [json.loads(call["function"]["arguments"]) for call in reply.tool_calls] == ARGUMENTS
        assert "".join(model.stream(HELLO, tools=[WEATHER])) == "Looking."
        with pytest.raises(TypeError, match="Unknown option 'tools'"):
            model.generate("a", tools=[WEATHER])


def test_a_grammar_that_gives_out_fails_its_own_request(served, monkeypatch):
    accept = GrammarMatcher.accept
    monkeypatch.setattr(GrammarMatcher, "accept", lambda matcher, token: accept(matcher, ord("?")))
    body = {"prompt": "a", "grammar": 'root ::= "no"'}
    assert served.post("/v1/completions", **body).status_code == 400
    assert "The grammar failed" in served.post("/v1/completions", **body, stream=True).text
    assert served.post("/v1/completions", prompt="\n").status_code == 200


def test_a_custom_tool_is_offered_and_its_call_comes_back_as_text(served, say):
    patch = '*** Begin Patch\n+print("é")\n*** End Patch'
    say("</think>\n\n" + CALL.replace("weather", "apply_patch").replace("city", "input").format(patch))
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch"}
    tools = [{"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": grammar}]
    streamed = events(served.post("/v1/responses", input="Hi", tools=tools, stream=True).text)
    (call,) = served.post("/v1/responses", input="Hi", tools=tools).json()["output"]
    for item in call, streamed[-2]["item"]:
        assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", patch)
    assert [(each["type"], each["delta"]) for each in streamed if "delta" in each] == [
        ("response.custom_tool_call_input.delta", patch)
    ]
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done."}
    request = Responses({"input": [*HELLO, call, result], "tools": tools}, "test").to_request()
    prompt = served.service.model.tokenizer.decode(served.service.tasks(request)[0].prompt.ids)
    assert all(text in prompt for text in ("start: begin_patch", f"<parameter=input>\n{patch}", "Done."))


def test_a_request_may_choose_its_reasoning_format(served, say):
    say("Hm.\n</think>\n\nHi")
    reply = served.post("/v1/chat/completions", messages=HELLO, reasoning_format="none").json()
    assert reply["choices"][0]["message"]["content"] == "<think>\nHm.\n</think>\n\nHi"


def test_parsing_can_be_skipped(served, say, monkeypatch):
    say(REPLY)
    monkeypatch.setattr(served.service, "config", replace(served.service.config, parse_replies=False))
    reply = served.post("/v1/chat/completions", messages=HELLO, tools=[WEATHER]).json()
    assert reply["choices"][0]["message"]["content"] == REPLY
