"""The official clients against SmolLM2-135M-Instruct, whose template knows no tools."""

import json

import pydantic
import pytest

from ringlet.convert import convert
from ringlet.hub import locate_checkpoint
from tests.support.serving import serving
from tests.support.templates import tool

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = tool("weather", ["city"], city={"enum": ["Oslo", "Oslo, Norway"]})
GREEDY = {"model": "any", "max_tokens": 48, "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = tmp_path_factory.mktemp("smol") / "smol.gguf"
    convert(locate_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct"), path, type="Q8_0")
    with serving(path, context=1024) as served:
        yield served
    path.unlink()


def test_both_clients_get_an_answer_whole_and_streamed(served):
    params = GREEDY | {"messages": QUESTION, "max_tokens": 8}
    assert "Paris" in served.openai.chat.completions.create(**params).choices[0].message.content
    chunks = served.openai.chat.completions.create(**params, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in served.anthropic.messages.create(**params).content[0].text
    with served.anthropic.messages.stream(**params) as stream:
        assert "Paris" in stream.get_final_text()


def test_both_clients_get_a_schema(served):
    class Capital(pydantic.BaseModel):
        capital: str = pydantic.Field(pattern="^[A-Z][a-z]{1,9}$")

    reply = served.openai.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Capital)
    assert reply.choices[0].message.parsed == Capital(capital="Paris")
    output = {
        "format": {
            "type": "json_schema",
            "schema": Capital.model_json_schema() | {"additionalProperties": False},
        }
    }
    reply = served.anthropic.messages.create(**GREEDY, messages=QUESTION, output_config=output)
    assert json.loads(reply.content[0].text) == {"capital": "Paris"}


def test_both_clients_make_a_tool_round_trip(served):
    asked, create = (
        [{"role": "user", "content": "How warm is it in Oslo?"}],
        served.openai.chat.completions.create,
    )
    named, result = {"type": "function", "function": {"name": "weather"}}, "It is 17 degrees in Oslo."
    message = create(**GREEDY, messages=asked, tools=[WEATHER], tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    assert json.loads(call.function.arguments)["city"].startswith("Oslo")
    history = [*asked, message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert (
        "17"
        in create(**GREEDY, messages=history, tools=[WEATHER], tool_choice="none").choices[0].message.content
    )

    create, tools = (
        served.anthropic.messages.create,
        [{"name": "weather", "input_schema": WEATHER["function"]["parameters"]}],
    )
    (use,) = create(
        **GREEDY, messages=asked, tools=tools, tool_choice={"type": "tool", "name": "weather"}
    ).content
    assert use.input["city"].startswith("Oslo")
    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": result}]}
    history = [*asked, {"role": "assistant", "content": [use]}, answer]
    assert (
        "17" in create(**GREEDY, messages=history, tools=tools, tool_choice={"type": "none"}).content[0].text
    )
