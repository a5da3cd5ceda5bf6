"""The syntaxes of Mistral, Granite 3 and Gemma 4, in small templates that write as the published ones do."""

import json
from functools import cache

import pytest

from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer, resolve_chat_params
from tests.support.templates import tool
from tests.support.vocabularies import END, vocabulary
from tests.text.test_call_lists import CALLED, HELLO, TOOLS, template

_NAME, _JSON = "{{ f.name }}", "{{ f.arguments | tojson }}"
_ID = "{{ c.id if c.id | length == 9 else raise_exception('Ids have nine characters.') }}"
_GEMMA_VALUES = (
    '{% macro value(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is boolean %}{{ x | tojson }}'
    "{% elif x is mapping %}{{ '{' }}{% for k, v in x | dictsort %}{{ k }}:{{ value(v) }}"
    "{{ ',' * (not loop.last) }}{% endfor %}}{% elif x is sequence %}[{% for v in x %}{{ value(v) }}"
    "{{ ',' * (not loop.last) }}{% endfor %}]{% else %}{{ x }}{% endif %}{% endmacro %}"
)
_GEMMA_CALL = f"<|tool_call>call:{_NAME}{{{{ value(f.arguments) }}}}<tool_call|>"
_NEMO_CALL = f'{{"name": "{_NAME}", "arguments": {_JSON}, "id": "{_ID}"}}'
TEMPLATES = {
    "ministral": template("", f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", "", ""),
    "mistral-small": template("", f"[TOOL_CALLS]{_NAME}[CALL_ID]{_ID}[ARGS]{_JSON}", "", ""),
    "nemo": template("[TOOL_CALLS][", _NEMO_CALL, ", ", "]"),
    "granite3": template("", "", "", "", tools="Respond with <|tool_call|> and a list. {{ tools | tojson }}"),
    "gemma4": _GEMMA_VALUES + template("", _GEMMA_CALL, "", "").replace("<think>", "<|channel>thought"),
}
GEMMA = TEMPLATES["gemma4"]
CONTROLS = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>']


def metadata(source):
    keys = vocabulary(words=CONTROLS, template=source)
    keys["tokenizer.ggml.tokens"][-len(CONTROLS) :] = CONTROLS
    keys["tokenizer.ggml.token_type"][-len(CONTROLS) :] = 3
    return Metadata(keys)


TOKENIZER = Tokenizer(metadata(None))


@cache
def builder(source):
    return PromptBuilder(ChatFormat(metadata(source), TOKENIZER), TOKENIZER)


def prompt_for(source, messages=(HELLO,), **options):
    return builder(source).chat(list(messages), resolve_chat_params({"tools": TOOLS} | options))


def calling(calls=CALLED, **fields):
    listed = [{"id": f"call_{name}_1234", "function": {"name": name, "arguments": x}} for name, x in calls]
    return {"role": "assistant", "tool_calls": listed} | fields


def shown(source, *messages):
    return TOKENIZER.decode(prompt_for(source, [HELLO, *messages]).ids).partition("assistant\n")[2]


def written(source, calls=CALLED):
    """Return the calls as a prompt's history has them."""
    return shown(source, calling(calls)).partition("<|im_end|>")[0]


def read(prompt, ids, tokenizer=TOKENIZER):
    reply = prompt.new_detokenizer(tokenizer.vocabulary, ())
    for token in [*ids, END]:
        reply.add(token)
    reply.finish()
    return [(b.name, json.loads(b.text)) if b.name else (b.kind, b.text) for b in reply.writer.blocks]


def ids_of(text):
    return TOKENIZER.encode_without_bos(text, controls=True)


def allows(prompt, text):
    return may_write(prompt, ids_of(text))


def may_write(prompt, ids):
    matcher = prompt.constraint.new_matcher()
    for token in [*ids, END]:
        if (mask := matcher.mask()) is not None and not mask[token]:
            return False
        matcher.accept(token)
    return not matcher.failure


each_syntax = pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)


@each_syntax
def test_what_the_template_writes_is_allowed_and_read_back_whole_or_by_bytes(source):
    prompt, text = prompt_for(source, thinking=False), written(source)
    assert "<tool_call>" not in text and allows(prompt, f"Well.{text}")
    assert read(prompt, ids_of(text)) == CALLED
    assert read(prompt, f"Well.{text}".encode()) == [("text", "Well."), *CALLED]


@each_syntax
def test_the_grammar_holds_each_call_to_its_tool(source):
    prompt, text = prompt_for(source, thinking=False, tool_choice="required"), written(source)
    assert allows(prompt, text)
    for right, wrong in ("clock", "watch"), ("city", "town"), ("-2", "2.5"), ("1.5", "true"):
        assert not allows(prompt, text.replace(right, wrong)), wrong


@each_syntax
def test_a_call_that_names_no_tool_is_text(source):
    text = written(source, [("rain", {"n": 1})])
    assert read(prompt_for(source, thinking=False), ids_of(text)) == [("text", text)]


def test_results_keep_their_calls_under_mistrals_short_ids():
    source = TEMPLATES["mistral-small"].replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    results = (
        {"role": "tool", "content": "=1", "tool_call_id": "call_clock_1234"},
        {"role": "tool", "content": "=2"},
    )
    text = shown(source, calling(), *results)
    first, second = (part[:9] for part in text.split("[CALL_ID]")[1:])
    assert first != second and f"{second}=1" in text and f"{second}=2" in text


def test_earlier_thinking_reaches_mistrals_template_as_a_part():
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
    )
    source = TEMPLATES["ministral"].replace("{{ m.content }}", parts).replace("<think>", "[THINK]")
    assert shown(source, calling(content="Wait.", reasoning_content="Hm.")).startswith(
        "[THINK]Hm.[/THINK]Wait.["
    )
    blocks = read(prompt_for(source), f"[THINK]Hm.[/THINK]{written(source)}".encode())
    assert blocks == [("thinking", "Hm."), *CALLED]


def test_granite_3_thinks_by_its_own_switch_and_wraps_its_answer():
    prompt = prompt_for("{{ 'Use <think></think>.' if thinking }}" + TEMPLATES["granite3"])
    text = "<think>Hm.</think><response>Yes.</response>"
    assert read(prompt, text.encode()) == [("thinking", "Hm."), ("text", "Yes.")]


NESTED = tool(
    "note", ["xml:lang"], **{"xml:lang": {"type": "string", "maxLength": 2}},
    rows={"type": "array", "items": {"type": "object", "properties": {"a": {"const": {"b": ["c"]}}}}},
    pair={"type": "array", "prefixItems": [{"type": "string"}]}, maybe={"type": ["integer", "null"]}, free={},
)  # fmt: skip
NOTED = {
    "xml:lang": "en",
    "maybe": None,
    "rows": [{"a": {"b": ["c"]}}, {}],
    "pair": ["{", 1e-3],
    "free": {"x y": [[], ""]},
}


def test_gemmas_nested_values():
    prompt, text = prompt_for(GEMMA, tools=[NESTED], thinking=False), written(GEMMA, [("note", NOTED)])
    assert allows(prompt, text) and read(prompt, text.encode()) == [("note", NOTED)]
    for right, wrong in (">en<", ">eng<"), (">c<", ">d<"), ("None", "true"), ("xml:lang", "lang"):
        assert not allows(prompt, text.replace(right, wrong)), wrong


@pytest.mark.parametrize(
    ("spelled", "value"),
    [
        ('{ <|"|>a<|"|> : 1 , b: [ 1, ], }', {"a": 1, "b": [1]}),
        ("{a:see: this,b:NaN}", {"a": "see: this", "b": "NaN"}),
        ("{a:[{b:1", {"a": [{"b": 1}]}),
        ("{a:[1}}", {"a": [1]}),
    ],
)
def test_a_careless_call_of_gemmas_inside_its_thinking_is_still_json(spelled, value):
    text = f"Hm.<|tool_call>call:clock{spelled}<tool_call|><channel|>"
    assert read(prompt_for(GEMMA, thinking=True), ids_of(text)) == [("thinking", "Hm."), ("clock", value)]


def test_text_beside_a_call_does_not_end_gemmas_turn():
    source = (
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}assistant\n{{ m.reasoning_content }}"
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{}{{ messages[-1].content }}"
        "{% endfor %}{{ m.content + '<turn|>' if m.content }}{% endfor %}"
    )
    text = shown(source, calling(CALLED[1:], content="Wait."), {"role": "tool", "content": "Noon"})
    assert text.endswith("Wait.<|tool_call>call:clock{}Noon")
