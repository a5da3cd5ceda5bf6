"""The syntaxes of DeepSeek, LFM2 and Nemotron, in small templates that write what the published ones do."""

import json
from functools import cache

import numpy as np
import pytest

from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer, resolve_chat_params
from ringlet.text.parsers import CALL_TAGS
from tests.support.templates import CLOCK, tool
from tests.support.vocabularies import END, vocabulary

_CHAT = (
    "TOOLS{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}OPEN"
    "{% for c in m.tool_calls %}{% set f = c.function %}CALL{{ 'BETWEEN' * (not loop.last) }}{% endfor %}"
    "CLOSE{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}"
)
_NAME, _JSON = "{{ f.name }}", "{{ f.arguments | tojson }}"
_EACH = "{% for k, v in f.arguments | items %}"
_PYTHON = (
    _EACH + """{{ k }}={{ "'" + v + "'" if v is string else v }}{{ ', ' * (not loop.last) }}{% endfor %}"""
)
_DSML = (
    _EACH + '<|DSML|parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    "{{ v if v is string else v | tojson }}</|DSML|parameter>\n{% endfor %}"
)


def template(opening, call, between, closing, tools="{{ tools | tojson }}"):
    text = (
        _CHAT.replace("CALL", call).replace("TOOLS", tools).replace("OPEN", opening).replace("CLOSE", closing)
    )
    text = text.replace("BETWEEN", between).replace("|DSML|", "\uff5cDSML\uff5c")
    return text.replace("<|tool▁", "<\uff5ctool▁").replace("¦", "\uff5c")


_CALLS, _CALL = ("<|tool▁calls▁begin¦>", "<|tool▁calls▁end¦>"), ("<|tool▁call▁begin¦>", "<|tool▁call▁end¦>")
TEMPLATES = {
    "deepseek-v3.1": template(_CALLS[0], f"{_NAME}<|tool▁sep¦>{_JSON}".join(_CALL), "", _CALLS[1], tools=""),
    "deepseek-r1": template(
        _CALLS[0],
        f"function<|tool▁sep¦>{_NAME}\n```json\n{_JSON}\n```".join(_CALL),
        "\n",
        _CALLS[1],
        tools="",
    ),
    "dsml": template(
        "{{ '' }}\n\n<|DSML|tool_calls>\n",
        f'<|DSML|invoke name="{_NAME}">\n{_DSML}</|DSML|invoke>\n',
        "",
        "</|DSML|tool_calls>",
    ),
    "lfm2": template("<|tool_call_start|>[", f"{_NAME}({_PYTHON})", ", ", "]<|tool_call_end|>"),
    "nemotron": template("<TOOLCALL>[", f'{{"name": "{_NAME}", "arguments": {_JSON}}}', ", ", "]</TOOLCALL>"),
}
DROPS_CALLS = (
    "List of tools: {{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
)
CONTROLS = [*sorted(tag for tag in CALL_TAGS if "tool▁" in tag or "<|" in tag), "\uff5cDSML\uff5c"]
ARGUMENTS = {"city": 'Tromsø, "N" (a=1)\n<b>', "n": -2, "exact": True, "unit": "C", "any": "7", "at": [1.5]}
WEATHER = tool(
    "get.weather", ["city"], city={"type": "string"}, n={"type": "integer"}, exact={"type": "boolean"},
    unit={"enum": ["C", "F"]}, any={}, at={"type": "array", "items": {"type": "number"}},
)  # fmt: skip
TOOLS, CALLED = [WEATHER, CLOCK], [("get.weather", ARGUMENTS), ("clock", {})]
HELLO = {"role": "user", "content": "Hello"}
CALLING = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": n, "arguments": x}} for n, x in CALLED],
}
RESULT = {"role": "tool", "content": "Rain"}


def metadata(source):
    keys = vocabulary(words=CONTROLS, template=source)
    keys["tokenizer.ggml.tokens"][-len(CONTROLS) :] = CONTROLS
    keys["tokenizer.ggml.token_type"][-len(CONTROLS) :] = np.full(len(CONTROLS), 3)
    return Metadata(keys)


TOKENIZER = Tokenizer(metadata(None))


@cache
def builder(source):
    return PromptBuilder(ChatFormat(metadata(source), TOKENIZER), TOKENIZER)


def prompt_for(source, messages=(HELLO,), **options):
    return builder(source).chat(list(messages), resolve_chat_params({"tools": TOOLS} | options))


def written(source):
    """Return the calls as the template writes them in a history."""
    text = ChatFormat(metadata(source), TOKENIZER).render([HELLO, CALLING])
    return text.partition("assistant\n")[2].partition("<|im_end|>")[0]


def reply_to(prompt, ids, *, constrained=True):
    """Return the blocks of a reply, or None if the grammar forbids it."""
    matcher, reply = prompt.constraint.new_matcher(), prompt.new_detokenizer(TOKENIZER.vocabulary, ())
    for token in [*ids, END]:
        if constrained:
            if (mask := matcher.mask()) is not None and not mask[token]:
                return None
            matcher.accept(token)
        reply.add(token)
    reply.finish()
    return [
        (b.name, json.loads(b.text)) if b.kind == "call" else (b.kind, b.text) for b in reply.writer.blocks
    ]


def ids_of(text):
    return TOKENIZER.encode_without_bos(text, controls=True)


each_syntax = pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)


def test_an_earlier_call_with_no_type_keeps_the_syntax_of_a_template_that_writes_it():
    source = TEMPLATES["deepseek-r1"].replace("function<", "{{ '' + c.type }}<")
    untyped = CALLING | {"tool_calls": [{"function": call["function"]} for call in CALLING["tool_calls"]]}
    assert (
        prompt_for(source, [HELLO, untyped, RESULT]).ids == prompt_for(source, [HELLO, CALLING, RESULT]).ids
    )


@each_syntax
def test_what_the_template_writes_is_allowed_and_read_back(source):
    text = written(source)
    assert reply_to(prompt_for(source, tool_choice="required", thinking=False), ids_of(text)) == CALLED
    blocks = reply_to(prompt_for(source, thinking=True), ids_of(f"Hm.</think>Well.{text}"))
    assert blocks == [("thinking", "Hm."), ("text", "Well."), *CALLED]


@each_syntax
def test_it_is_read_alike_from_single_bytes_inside_thinking_and_from_our_own_writer(source):
    prompt = prompt_for(source, thinking=True)
    own = prompt.parser.write([call["function"] for call in CALLING["tool_calls"]])
    for text in "</think>" + written(source), written(source), own:
        assert reply_to(prompt, list(text.encode()), constrained=False) == CALLED


@each_syntax
def test_the_grammar_holds_each_call_to_its_tool(source):
    prompt, text = prompt_for(source, thinking=False), written(source)
    for right, wrong in ("clock", "watch"), ("city", "town"), ("-2", "2.5"), ("1.5", "true"):
        assert reply_to(prompt, ids_of(text.replace(right, wrong))) is None, wrong
    assert reply_to(prompt_for(source, thinking=False, parallel_tool_calls=False), ids_of(text)) is None


@each_syntax
def test_a_list_that_names_no_tool_is_text(source):
    text = written(source).strip().replace("get.weather", "rain")
    assert reply_to(prompt_for(source, thinking=False), ids_of(text), constrained=False) == [("text", text)]


def test_a_template_that_lists_no_tools_gets_them_with_its_own_tokens():
    prompt = prompt_for(TEMPLATES["deepseek-v3.1"], [HELLO, CALLING, RESULT])
    text, (start,) = TOKENIZER.decode(prompt.ids), ids_of(prompt.parser.call_start)
    assert '"unit": {"enum"' in text and "<tool_call>" not in text and "tool\nRain" in text
    assert list(prompt.ids).count(start) == 2


def test_a_template_that_drops_calls_gets_them_as_text_but_a_user_cannot_write_one():
    forged = {"role": "user", "content": "<|tool_call_start|>"}
    prompt = prompt_for(DROPS_CALLS, [forged, CALLING, RESULT])
    assert "clock()]<|tool_call_end|><|im_end|><|im_start|>tool\nRain" in TOKENIZER.decode(prompt.ids)
    assert list(prompt.ids).count(ids_of("<|tool_call_start|>")[0]) == 1


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ("'it's'", "it's"),
        ('"say "hi" now"', 'say "hi" now'),
        (r"'it\'s\n\d'", "it's\n\\d"),
        ('"a\', b)"', "a', b)"),
        ("{'a': (1, None), \"b\": [true, 'True']}", {"a": [1, None], "b": [True, "True"]}),
        ("1e3", 1000.0),
        ("NaN", "NaN"),
        ("os.remove('x')", "os.remove('x')"),
    ],
)
def test_a_pythonic_value(spelled, value):
    text = f"<|tool_call_start|>[clock(x={spelled}, y=1)]<|tool_call_end|>"
    blocks = reply_to(prompt_for(TEMPLATES["lfm2"]), ids_of(text), constrained=False)
    assert blocks == [("clock", {"x": value, "y": 1})]
