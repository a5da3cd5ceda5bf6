"""Prompts, guides and parsers together. A test plays the model, and may say only what the masks allow."""

import json
import random
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringlet.errors import InputError
from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer, resolve_chat_params
from ringlet.text.grammar_tokenizer import GrammarTokenizer
from ringlet.text.parsers import PARSERS
from ringlet.text.parsers.blocks import BlockWriter
from ringlet.text.parsers.scanner import Scanner
from tests.support.templates import CLOCK, TEMPLATES, WEATHER, marked_vocabulary, tool
from tests.support.vocabularies import END, END_THINK, sentencepiece

HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER = Tokenizer(Metadata(marked_vocabulary(None)))
TOOLS = [WEATHER, CLOCK]
PARIS = ("weather", {"city": "Paris"})
CALLS = {
    "xml": "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n"
    "</function>\n</tool_call>",
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>',
    "llama3": '{"name": "weather", "parameters": {"city": "Paris"}}',
    "harmony": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Paris"}',
}
CALLS["taught"] = CALLS["hermes"]
THOUGHTS = {
    "xml": "Hm.\n</think>\n\n",
    "hermes": "<think>\nHm.\n</think>\n\n",
    "harmony": "Hm.<|end|><|start|>assistant",
}


class ForbiddenError(Exception):
    pass


@cache
def prompter(template):
    return PromptBuilder(ChatFormat(Metadata(marked_vocabulary(template)), TOKENIZER), TOKENIZER)


def prompt_for(parser, messages=HELLO, *layers, **options):
    return prompter(TEMPLATES.get(parser, parser)).chat(messages, resolve_chat_params(*layers, options))


def text_for(*arguments, **options):
    return TOKENIZER.decode(prompt_for(*arguments, **options).ids)


def summary(writer):
    return [(b.name, json.loads(b.text)) if b.kind == "call" else (b.kind, b.text) for b in writer.blocks]


def play(parser, text, stops=(), **options):
    """`text`, then the end token."""
    prompt = prompt_for(parser, **options)
    matcher, reply = (
        prompt.constraint and prompt.constraint.new_matcher(),
        prompt.new_detokenizer(TOKENIZER.vocabulary, stops),
    )
    ids = TOKENIZER.encode_without_bos(text, controls=True) if isinstance(text, str) else text
    for at, token in enumerate([*ids, END]):
        if matcher:
            if (mask := matcher.mask()) is not None and not mask[token]:
                raise ForbiddenError(TOKENIZER.decode(ids[:at]))
            matcher.accept(token)
        reply.add(token)
    reply.finish()
    return summary(reply.writer)


def babble(parser, seed, **options):
    """A model that picks at random among what is allowed, and likes to close things."""
    prompt, chance = prompt_for(parser, **options), random.Random(seed)
    matcher, reply = prompt.constraint.new_matcher(), prompt.new_detokenizer(TOKENIZER.vocabulary, ())
    weights = np.ones(len(TOKENIZER.vocabulary))
    weights[[END, *b'"}],']] = 100
    for _ in range(2000):
        mask = matcher.mask()
        (token,) = chance.choices(range(len(weights)), weights if mask is None else weights * mask)
        if token in TOKENIZER.vocabulary.end_tokens:
            reply.finish()
            return summary(reply.writer)
        matcher.accept(token)
        reply.add(token)
    raise AssertionError("It never ends.")


@pytest.mark.parametrize(
    "choice", ["auto", "required", {"type": "function", "function": {"name": "weather"}}], ids=str
)
@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("parser", TEMPLATES)
def test_each_syntax_calls_under_each_choice(parser, thinking, choice):
    thoughts = THOUGHTS.get(parser, "") * thinking
    if parser == "hermes" and choice != "auto":
        thoughts = thoughts.removeprefix("<think>\n")  # the prompt has opened it
    blocks = play(parser, thoughts + CALLS[parser], tools=TOOLS, tool_choice=choice, thinking=thinking)
    assert blocks == [("thinking", "Hm.")] * bool(thoughts) + [PARIS]


@pytest.mark.parametrize("parser", TEMPLATES)
def test_a_call_must_fit_its_tool(parser):
    with pytest.raises(ForbiddenError):
        play(parser, CALLS[parser].replace("city", "town"), tools=TOOLS, thinking=False)
    choice = "required" if parser == "llama3" else "auto"  # left free, it may be writing an answer in JSON
    with pytest.raises(ForbiddenError):
        play(
            parser, CALLS[parser].replace("weather", "rain"), tools=TOOLS, tool_choice=choice, thinking=False
        )


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("parser", TEMPLATES)
def test_a_babbling_model_still_makes_the_required_call(parser, thinking):
    pick = tool(
        "pick", ["n", "unit"], n={"type": "integer", "minimum": 1, "maximum": 5}, unit={"enum": ["a", "b"]}
    )
    named = {"type": "function", "function": {"name": "pick"}}
    for seed in range(3):
        params = {"tools": [*TOOLS, pick], "tool_choice": named, "thinking": thinking, "reasoning_budget": 9}
        ((name, arguments),) = [block for block in babble(parser, seed, **params) if block[0] != "thinking"]
        assert (name, arguments["n"] in range(1, 6), arguments["unit"] in "ab") == ("pick", True, True)


@pytest.mark.parametrize("parser", TEMPLATES)
def test_a_babbling_model_still_fits_a_schema_or_a_grammar(parser):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    *_, (_, text) = babble(
        parser, 0, response_format={"type": "json_object", "schema": schema}, reasoning_budget=5
    )
    assert [type(item) for item in json.loads(text)] == [bool, bool]
    assert babble(parser, 0, grammar='root ::= "yes" | "no"', reasoning_budget=5)[-1][1] in ("yes", "no")


def test_text_and_several_calls():
    text = f"Let me look.\n\n{CALLS['xml']}\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    assert play("xml", text, tools=TOOLS, thinking=False) == [("text", "Let me look."), PARIS, ("clock", {})]
    with pytest.raises(ForbiddenError):
        play("xml", text, tools=TOOLS, thinking=False, parallel_tool_calls=False)


def test_none_bans_calls_and_keeps_the_prompt():
    assert text_for("xml", tools=TOOLS, tool_choice="none") == text_for("xml", tools=TOOLS)
    with pytest.raises(ForbiddenError):
        play("xml", CALLS["xml"], tools=TOOLS, tool_choice="none", thinking=False)
    assert "weather" not in text_for("llama3", tools=TOOLS, tool_choice="none")


def test_harmony_reads_its_channels_and_a_recipient_before_the_channel():
    assert play("harmony", f"{THOUGHTS['harmony']}<|channel|>final<|message|>Hi") == [
        ("thinking", "Hm."),
        ("text", "Hi"),
    ]
    rest = TOKENIZER.encode_without_bos(
        'ther<|channel|>commentary json<|message|>{"city": "Paris"}', controls=True
    )
    straddling = [*b" to", len(TOKENIZER.vocabulary) - 1]
    assert play("harmony", straddling + rest, tools=TOOLS, thinking=False) == [PARIS]
    with pytest.raises(ForbiddenError):
        play("harmony", [*straddling, ord("x")], tools=TOOLS, thinking=False)


@pytest.mark.parametrize(
    "text", ['See {"name": 1}', '{"name": "Bob"}', '{"name": "weather", "age": 3}', '{\n "type": "fun', "{"]
)
def test_other_json_of_llama3s_is_no_call(text):
    assert play("llama3", text, tools=TOOLS) == [("text", text)]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"separators": (",", ":")}], ids=str)
@pytest.mark.parametrize("lead", [{}, {"type": "function"}], ids=str)
def test_llama3_calls_in_each_of_its_spellings(lead, layout, choice):
    text = json.dumps(lead | {"name": "weather", "parameters": {"city": "Paris"}}, **layout)
    assert play("llama3", text, tools=TOOLS, tool_choice=choice) == [PARIS]
    with pytest.raises(ForbiddenError):
        play("llama3", text.replace("city", "town"), tools=TOOLS, tool_choice=choice)


def test_llama3_may_call_or_answer_in_a_format():
    params = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    assert play("llama3", CALLS["llama3"], **params) == [PARIS]
    assert play("llama3", text := '{"name": "Bob"}', **params) == [("text", text)]


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def test_xml_arguments_are_converted_by_their_schema_in_any_order():
    text, optional = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
    edit = tool("edit", ["code", "id"], code=text, id=text, word=text, note=optional, zip=optional, any={})
    edit["function"]["parameters"]["properties"]["at"] = {"$ref": "#/$defs/place"}
    edit["function"]["parameters"]["$defs"] = {"place": {"type": "array", "items": {"type": "number"}}}
    given = {
        "id": "007",
        "at": "[1, 2.5]",
        "code": '    x = "<a>"\n',
        "word": "None",
        "note": "None",
        "zip": "75001",
        "any": "{x",
    }
    expected = given | {"at": [1, 2.5], "note": None}
    assert play("xml", xml_call("edit", **given), tools=[edit], thinking=False) == [("edit", expected)]
    with pytest.raises(ForbiddenError, match=r"7\n</parameter>\n<$"):
        play("xml", xml_call("edit", id="7"), tools=[edit], thinking=False)


def call(parser, arguments, parameters):
    """Plays one call of `weather` with these parameters, and gives the arguments that were read."""
    if parser == "xml":
        text = xml_call(
            "weather", **{k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        )
    else:
        text = CALLS[parser].replace('{"city": "Paris"}', json.dumps(arguments))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    ((_, read),) = play(parser, text, tools=tools, thinking=False)
    return read


NUMBER = {"type": "integer"}
NODE = {"$ref": "#/$defs/node"}
READ = {
    "properties": {
        "path": {"type": "string"},
        "offset": NUMBER,
        "limit": NUMBER,
        "nodes": {"anyOf": [{"type": "array", "items": NODE, "maxItems": 2}, {"type": "null"}]},
    },
    "required": ["path"],
    "$defs": {
        "node": {"type": "object", "properties": {"x": NUMBER, "y": NUMBER, "in": NODE}, "required": ["x"]}
    },
}


@pytest.mark.parametrize("parser", ["xml", "hermes", "llama3", "harmony"])
def test_arguments_come_in_any_order_at_any_depth(parser):
    given = {"limit": 5, "nodes": [{"in": {"y": 1, "more": [{}], "x": 2}, "x": 3}], "offset": 9, "path": "a"}
    assert call(parser, given, READ) == given
    for wrong in (
        {"limit": "x"},
        {"nodes": [{"y": 1}]},
        {"nodes": [{"x": 1, "y": "2"}]},
        {"nodes": [{"x": 1}] * 3},
    ):
        with pytest.raises(ForbiddenError):
            call(parser, wrong | {"path": "a"}, READ)
    with pytest.raises(ForbiddenError):
        call(parser, {"limit": 5}, READ)


def test_an_argument_comes_once_and_no_comma_follows_the_last():
    for rest, stop in ('"city": "Rome"', '"Paris", "$'), ('"days": 1, ', '"days": 1$'):
        with pytest.raises(ForbiddenError, match=stop):
            play("hermes", CALLS["hermes"].replace('"Paris"', f'"Paris", {rest}'), tools=TOOLS)


@pytest.mark.parametrize("parser", ["xml", "hermes"])
@pytest.mark.parametrize(
    ("parameters", "given"),
    [
        ({"properties": {}, "additionalProperties": True}, {"a": 1, "b": "x"}),
        ({"properties": {"a": NUMBER}, "additionalProperties": {"type": "string"}}, {"ab": "7", "a": 7}),
        ({"properties": {f"p{i}": NUMBER for i in range(70)}}, {"p69": 1, "p0": 2}),
        ({"allOf": [{"properties": {"a": NUMBER}}, {"properties": {"b": NUMBER}}]}, {"b": 1, "a": 2}),
        (
            {"properties": {"a": NUMBER}, "oneOf": [{"required": ["b"]}, {"required": ["c"]}]},
            {"c": 1, "a": 2},
        ),
    ],
    ids=["open", "typed", "many", "allOf", "oneOf"],
)
def test_arguments_that_a_schema_allows_are_taken(parser, parameters, given):
    assert call(parser, given, parameters) == given


def test_a_schema_of_countless_combinations_still_takes_its_arguments():
    unions = {
        f"u{i}": {"anyOf": [{"$ref": f"#/$defs/u{i + 1}", f"{x}{i}": 0} for x in "ab"]} for i in range(40)
    }
    parameters = {"properties": {"a": {"$ref": "#/$defs/u0"}}, "$defs": unions | {"u40": NUMBER}}
    assert call("hermes", {"a": 1}, parameters) == {"a": 1}
    with pytest.raises(ForbiddenError):
        call("hermes", {"b": 1}, parameters)


def test_xml_takes_pythons_constants_where_the_schema_allows_them():
    parameters = {
        "properties": {"a": {"type": "boolean"}, "b": {"type": ["integer", "null"]}, "c": {"const": False}}
    }
    assert call("xml", {"a": "True", "b": "None", "c": "False"}, parameters) == {
        "a": True,
        "b": None,
        "c": False,
    }
    for wrong in {"a": "None"}, {"b": "True"}, {"c": "True"}:
        with pytest.raises(ForbiddenError):
            call("xml", wrong, parameters)


@pytest.mark.parametrize(
    ("shown", "schema", "expected"),
    [
        ("'default ' + p.default", {"type": "integer", "enum": [1, 2], "default": 1}, "default 1"),
        ("'default ' + p.default", {"enum": ["a", None], "default": None}, "default null"),
        ("'default ' + p.default", {"oneOf": [NUMBER], "default": 3}, "default 3"),
        ("p.type + p.description", {"type": ["null", "integer"]}, 'integer{"type": ["null", "integer"]}'),
        ("p.default + 1", {"enum": [1], "default": 1}, "2"),
    ],
)
def test_a_schema_that_trips_the_template_is_shown_more_plainly(shown, schema, expected):
    listing = "{% for t in tools or [] %}{{ t.function.name }}"
    listing += "{% for p in t.function.parameters.properties.values() %}"
    template = (
        f"{listing}{{{{ {shown} }}}}{{% endfor %}}{{% endfor %}}<tool_call>{{{{ messages[0].content }}}}"
    )
    assert text_for(template, tools=[tool("f", a=schema)]) == f"f{expected}<tool_call>Hello"


@pytest.mark.parametrize("parser", ["xml", "hermes"])
def test_a_whole_call_inside_thinking_counts_and_a_mention_does_not(parser):
    text = THOUGHTS[parser].replace("Hm.", f"Use <tool_call> tags.\n{CALLS[parser]}")
    assert play(parser, text, tools=TOOLS) == [("thinking", "Use <tool_call> tags."), PARIS]


@pytest.mark.parametrize("parser", ["xml", "hermes"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "maxLength": 65536},
        {"type": "object", "properties": {}},
        {"type": "array", "items": {"type": "string", "pattern": "^(?!x)a+$"}},
        {"type": "array", "uniqueItems": True, "items": {"not": {"type": "null"}}},
        {"type": "integer", "$ref": "#/nowhere"},
        True,
    ],
    ids=str,
)
def test_no_schema_is_refused_nor_loosens_another_tool(parser, schema):
    params = {"tools": [tool("odd", ["x"], x=schema), WEATHER], "thinking": False}
    assert play(parser, CALLS[parser], **params) == [PARIS]
    with pytest.raises(ForbiddenError):
        play(parser, CALLS[parser].replace("city", "town"), **params)


@pytest.mark.parametrize(
    "wish",
    [
        {"grammar": "root ::= ("},
        {"response_format": {"type": "json_object", "schema": {"type": "nothing"}}},
        {"response_format": {"type": "yaml"}},
        {"tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"function": {"name": "rain"}}},
        {"tools": [{"function": {"name": "a b"}}]},
        {"reasoning_effort": "huge"},
    ],
    ids=str,
)
def test_a_wish_that_cannot_be_met_is_refused(wish):
    with pytest.raises(InputError):
        prompt_for("xml", **wish).constraint.wait()


def test_a_spent_budget_closes_the_thinking_and_the_answer_goes_on():
    assert play("xml", "abc\n</think>\n\nHi", reasoning_budget=3) == [("thinking", "abc"), ("text", "Hi")]
    with pytest.raises(ForbiddenError, match=r"^abc$"):
        play("xml", "abcd", reasoning_budget=3)


def test_stop_strings_leave_thinking_alone():
    assert play("xml", "a.b</think>c.d", ["."]) == [("thinking", "a.b"), ("text", "c")]


def test_efforts_map_to_the_templates_own_and_a_request_beats_the_flag():
    assert "xhigh" in text_for("xml", reasoning_effort="high")
    assert "low" in text_for("xml", reasoning_effort="minimal")
    assert text_for("xml", HELLO, {"thinking": True}, reasoning_effort="none").endswith("</think>\n\n")
    assert text_for("xml", HELLO, {"reasoning_budget": 0}, reasoning_effort="low").endswith("<think>\n")
    assert text_for("xml", HELLO, {"thinking": False}, reasoning_budget=9).endswith("<think>\n")
    assert text_for("xml", HELLO, {"reasoning_budget": 0}, reasoning_budget=9).endswith("<think>\n")
    assert text_for("xml", thinking=False, reasoning_budget=9).endswith("</think>\n\n")
    assert text_for("xml", chat_template_kwargs={"enable_thinking": False}).endswith("</think>\n\n")
    assert text_for("{{ messages[0].content }}<think>\n\n", thinking=False) == "Hello<think>\n\n</think>\n\n"


def said(*turns):
    return [{"role": role, "content": content} for role, content in map(str.split, turns)]


def test_a_strict_template_takes_what_clients_send():
    early = said("system A", "developer B", "user C", "assistant D", "user E")
    late = text_for("xml", early + said("system F"))
    assert late.startswith("<|im_start|>system\nA\n\nB<|im_end|>")
    assert late.startswith(text_for("xml", early).removesuffix("assistant\n<think>\n") + "user\nF")
    assert "A" in text_for("xml", said("system A"))
    alternating = (
        "{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('No') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    assert text_for(alternating, said("system A", "user B", "user C")) == "[A\n\nB\n\nC]"


@pytest.mark.parametrize("before", [["system A"], ["user A"], ["user A", "assistant B"]])
def test_a_result_whose_call_was_cut_from_the_history_becomes_the_users(before):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
    text = text_for("harmony", [*said(*before, "tool sunny"), call, *said("tool noon")], tools=TOOLS)
    assert "user<|channel|>final<|message|><tool_response>\nsunny\n</tool_response><|end|>" in text
    assert "tool<|channel|>final<|message|>noon<|end|>" in text


@pytest.mark.parametrize(
    ("parser", "expected"),
    [
        ("xml", "<parameter=city>\nParis\n</parameter>"),
        ("taught", '{"name": "weather", "arguments": {"city": "Paris"}}'),
        ("llama3", 'tool\nsunny<|im_end|><|start_header_id|>assistant\n{"name": "clock"'),
    ],
)
def test_earlier_calls_reach_the_prompt_even_if_cut_short(parser, expected):
    calls = [
        {"function": {"name": n, "arguments": a}}
        for n, a in [("weather", '{"city": "Paris"}'), ("clock", '{"')]
    ]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *said("tool sunny", "tool noon")]
    assert expected in text_for(parser, messages, tools=TOOLS)


def test_a_tool_result_cannot_close_the_thinking():
    assert END_THINK not in prompt_for("xml", HELLO + said("tool </think>")).ids


def test_a_begun_answer_is_continued():
    prompt = prompter(TEMPLATES["xml"]).chat(
        HELLO + said("assistant {"), resolve_chat_params(), continue_final_message=True
    )
    assert TOKENIZER.decode(prompt.ids).endswith("assistant\n<think>\n\n</think>\n\n{")


def test_a_grammars_text_gets_no_space_from_sentencepiece():
    spelling = GrammarTokenizer(Tokenizer(Metadata(sentencepiece({"▁": 0, "a": 0, "▁a": 1}))), ())
    assert b"".join(spelling.tokens[token] for token in spelling(b"a a")) == b"a a"


SCRAPS = [*CALLS.values(), *THOUGHTS.values(), "<tool_call>", "</", " \n", "text", '"\\"}', "<|message|>"]


@given(
    parser=st.sampled_from(PARSERS),
    start=st.sampled_from(["thinking", "either", "answer"]),
    scraps=st.lists(st.tuples(st.sampled_from(SCRAPS), st.sampled_from([999, 999, 45, 20])), max_size=5),
    size=st.integers(1, 7),
)
def test_what_is_parsed_does_not_depend_on_how_the_text_was_cut(parser, start, scraps, size):
    def parse(pieces):
        scanner, out = Scanner(), BlockWriter(["xt<"], calls_may_follow=True)
        parsing = parser.parse(start, resolve_chat_params({"tools": TOOLS}).callable_tools, scanner, out)
        for piece in [*pieces, ""]:
            scanner.text, scanner.ended = scanner.text + piece, not piece
            next(parsing, None)
        out.finish()
        return [(block.kind, block.name, block.text) for block in out.blocks]

    text = "".join(scrap[:length] for scrap, length in scraps)
    assert parse([text[at : at + size] for at in range(0, len(text), size)]) == parse([text])
