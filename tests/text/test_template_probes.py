"""What a template does is found by probes, and no message is lost in silence."""

import json

import numpy as np
import pytest

from ringlet.errors import InputError
from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer, resolve_chat_params
from tests.support.templates import HERMES, QWEN_XML, WEATHER, tool
from tests.support.vocabularies import CHATML, END, FIRST_WORD, vocabulary

HELLO = [{"role": "user", "content": "Hello"}]
CALL = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}],
}
PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
NORMAL, CONTROL = 1, 3


class Model:
    """A vocabulary and a template. `controls` are further control tokens."""

    def __init__(self, template=CHATML, controls=(), source=None, keys=(), **overrides):
        keys = vocabulary(words=controls, template=template, **overrides) | dict(keys)
        keys["tokenizer.ggml.token_type"][FIRST_WORD:] = CONTROL
        self.tokenizer = Tokenizer(Metadata(keys))
        self.prompter = PromptBuilder(ChatFormat(Metadata(keys), self.tokenizer, source), self.tokenizer)

    def prompt(self, messages=HELLO, **options):
        return self.prompter.chat(messages, resolve_chat_params(options))

    def text(self, messages=HELLO, **options):
        return self.tokenizer.decode(self.prompt(messages, **options).ids)

    def reads(self, text, stops=(), **options):
        """Return the blocks of the reply `text`, which the masks must allow."""
        prompt = self.prompt(**options)
        matcher = prompt.constraint and prompt.constraint.new_matcher()
        reply = prompt.new_detokenizer(self.tokenizer.vocabulary, stops)
        for at, token in enumerate([*(ids := self.tokenizer.encode(text)), END]):
            if matcher:
                assert (mask := matcher.mask()) is None or mask[token], self.tokenizer.decode(ids[:at])
                matcher.accept(token)
            reply.add(token)
        reply.finish()
        self.stopped_at = reply.writer.stops.matched
        return [
            (b.name, json.loads(b.text)) if b.kind == "call" else (b.kind, b.text)
            for b in reply.writer.blocks
        ]


def said(*turns):
    return [{"role": role, "content": content} for role, content in map(str.split, turns)]


def each(body):
    return f"{{% for m in messages %}}{body}{{% endfor %}}"


def test_a_request_with_tools_takes_the_tool_use_template_and_its_syntax():
    keys = {"tokenizer.chat_template.tool_use": QWEN_XML}
    model = Model(keys=keys)
    assert (model.text(), model.text(tools=[WEATHER])) == (
        Model().text(),
        Model(QWEN_XML).text(tools=[WEATHER]),
    )
    assert type(model.prompt(tools=[WEATHER]).parser).__name__ == "QwenXmlParser"
    assert Model(keys=keys, source=HERMES).text(tools=[WEATHER]) == Model(HERMES).text(tools=[WEATHER])


def test_a_tool_use_template_of_an_unknown_syntax_gets_its_tools_and_the_hermes_format():
    listing = "{% for tool in tools %}Has {{ tool.function.name }}.{% endfor %}" + each(PARTS)
    text = Model(keys={"tokenizer.chat_template.tool_use": listing}).text(tools=[WEATHER])
    assert (text.startswith("Has weather.You can call"), text.endswith("Hello")) == (True, True)


@pytest.mark.parametrize(
    "content",
    [
        PARTS,
        "{{ m.content[0].text }}",
        f"{{% if m.role == 'system' %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}",
    ],
    ids=["all", "first", "not the system's"],
)
def test_a_template_that_reads_parts_gets_parts(content):
    assert (
        Model(each(f"[{content}]")).text(said("system A", "user B", "assistant C", "user D"))
        == "[A][B][C][D]"
    )


def test_a_template_that_always_loops_over_its_tools_serves_a_chat_without_any():
    assert Model("{% for tool in tools %}Has one.{% endfor %}" + CHATML).text() == Model().text()
    assert Model("{{ tools is none }}" + CHATML).text().startswith("True")


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content | upper }}", "EN:HI"),
        ("{{ m.content.partition(':')[2] }}", "hi"),
        ("{{ m.content if m.content.startswith('en:') else raise_exception('No language.') }}", "en:hi"),
        ("{{ m.content if m.content.endswith('hi') else raise_exception('No greeting.') }}", "en:hi"),
    ],
)
def test_a_template_that_looks_into_a_message_does_not_lose_it(body, text):
    assert Model(each(body)).text(said("user en:hi")) == text


def test_a_late_system_message_erases_no_earlier_one():
    last = "{% set n = namespace() %}" + each(
        "{% if m.role == 'system' %}{% set n.said = m.content %}{% endif %}"
    )
    template = last + "{{ n.said }}" + each("{% if m.role != 'system' %}[{{ m.content }}]{% endif %}")
    assert Model(template).text(said("system A", "user B", "system C", "user D")) == "A[B][C][D]"


def test_a_role_that_the_template_skips_is_repaired_or_refused():
    model = Model(each("{% if m.role in ('user', 'assistant') %}[{{ m.content }}]{% endif %}"))
    assert model.text(said("system s", "user is")) == "[s\n\nis]"
    assert model.tokenizer.decode(model.prompter.plain_chat(said("system s", "user is")).ids) == "[s\n\nis]"
    with pytest.raises(InputError, match="leaves out a message of the role 'critic'"):
        model.text(said("critic A", "user A"))
    with pytest.raises(InputError, match="leaves out"):
        Model("{{ messages[-1].content }}").text(said("user A", "assistant B", "user C"))


@pytest.mark.parametrize("role", ["m.role", "m.role != 'tool'"])
def test_calls_and_results_that_the_template_skips_are_written_out(role):
    template = "{{ tools | tojson }} <tool_call>" + each(
        f"{{% if {role} %}}[{{{{ m.content }}}}]{{% endif %}}"
    )
    text = Model(template).text([*HELLO, CALL, *said("tool sunny")], tools=[WEATHER])
    assert ('{"city": "Paris"}' in text, "sunny" in text) == (True, True)


def test_a_comment_in_the_template_decides_nothing():
    model = Model(
        "{# <function= <parameter= <|channel|> <|message|> 'max' 'minimal' #}{{ reasoning_effort }}" + CHATML
    )
    assert "You can call these functions" in model.text(tools=[WEATHER])
    assert model.text(reasoning_effort="max").startswith("high")


def test_a_syntax_that_only_borrows_the_tag_is_not_taken_for_hermes():
    calls = "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}(...)</tool_call>{% endfor %}"
    model = Model("{{ tools | tojson }}" + each("{{ m.content }}" + calls))
    assert "You can call these functions" in model.text(tools=[WEATHER])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("gap", ["\n", ""])
def test_glm_calls_in_its_own_syntax(gap, choice):
    def call(name, key, value):
        parts = f"<tool_call>{name}", f"<arg_key>{key}</arg_key>", f"<arg_value>{value}</arg_value>"
        return gap.join([*parts, "</tool_call>"])

    shown = call("{{ c.function.name }}", "{{ k }}", "{{ v }}")
    calls = (
        f"{{% for c in m.tool_calls %}}{{% for k, v in c.function.arguments.items() %}}{shown}{{% endfor %}}"
    )
    template = "{{ tools | tojson }}" + each("{{ m.content }}" + calls + "{% endfor %}")
    model = Model(template, ["<tool_call>", "<arg_key>", "</arg_value>"])
    reply = call("weather", "city", "7") + gap + call("weather", "city", "Oslo")
    options = {"tools": [WEATHER], "tool_choice": choice}
    assert model.reads(reply, **options) == [("weather", {"city": "7"}), ("weather", {"city": "Oslo"})]
    with pytest.raises(AssertionError, match="<arg_key>"):
        model.reads(call("weather", "town", "Oslo"), **options)


BARE = "<function=weather>\n<parameter=city>\n{}</function>"


@pytest.mark.parametrize("closing", ["", "\n</tool_call>"])
def test_an_xml_call_needs_no_outer_tags(closing):
    model, call = Model(QWEN_XML), BARE.format("Oslo\n</parameter>\n") + closing
    options, oslo = {"tools": [WEATHER], "thinking": False}, ("weather", {"city": "Oslo"})
    assert model.reads(f"So.\n{call}\n{call}", **options) == [("text", "So."), oslo, oslo]
    assert model.reads(text := "Write <function=name> or <function=", **options) == [("text", text)]
    with pytest.raises(AssertionError, match="<parameter="):
        model.reads(call.replace("city", "town"), **options)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((f"{text}\n</parameter>\n", text) for text in ("a </parameter> b", "<parameter>a</parameter>", "")),
        *(
            (f"{text}\n</parameter>\n", text)
            for text in ("a\n</parameter> b", "a</parameter>\nb </function>")
        ),
        ("</parameter>\n", ""),
        ("Oslo</parameter>\n", "Oslo"),
    ],
)
def test_an_xml_value_ends_only_where_the_call_goes_on(written, value):
    model, options = Model(QWEN_XML), {"tools": [WEATHER], "thinking": False}
    assert model.reads(BARE.format(written), **options) == [("weather", {"city": value})]
    both = BARE.format(written + "<parameter=days>\n2\n</parameter>\n")
    assert model.reads(both, **options) == [("weather", {"city": value, "days": 2})]


def test_an_option_that_nothing_fits_gives_a_bare_value_no_type():
    optional = tool("weather", city={"anyOf": [{"not": {}}, {"type": "string"}]})
    blocks = Model(QWEN_XML).reads(BARE.format("[]\n</parameter>\n"), tools=[optional], thinking=False)
    assert blocks == [("weather", {"city": "[]"})]


@pytest.mark.parametrize("tags", [("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")], ids=str)
def test_thinking_is_read_between_control_tokens(tags):
    model, text = Model(controls=tags), "{} cat{}a".format(*tags)
    assert model.reads(text) == model.reads(text, reasoning_budget=4) == [("thinking", "cat"), ("text", "a")]
    with pytest.raises(AssertionError):
        model.reads(text, reasoning_budget=2)


def test_tags_that_a_file_calls_control_tokens_are_still_read():
    kinds = np.array([NORMAL] * 256 + [CONTROL] * 7)
    model = Model(HERMES, ["<tool_call>", "</tool_call>"], token_type=kinds)
    text = '<think>Hm.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert model.reads(text, tools=[WEATHER]) == [("thinking", "Hm."), ("weather", {"city": "Oslo"})]


def test_however_a_file_names_an_end_it_is_one():
    normal = Model(token_type=np.full(FIRST_WORD, NORMAL), eos_token_id=0)
    assert normal.tokenizer.vocabulary.end_tokens == {0, END}
    assert END in normal.prompt().ids
    assert Model(eos_token_ids=np.array([7, 8])).tokenizer.vocabulary.end_tokens == {7, 8, END}
    assert Model(CHATML.replace("im_end", "done"), ["<|done|>"]).prompt().end_tokens == {FIRST_WORD}
    assert not Model().prompt().end_tokens


def test_a_stop_string_may_name_a_control_token():
    model = Model(controls=["<|next|>"])
    assert model.reads("a<|<|next|>b", ["<|next|>"]) == [("text", "a<|")]
    assert model.stopped_at == "<|next|>"


@pytest.mark.parametrize(("text", "kept"), [("", "Hm."), ("Looking.", "Hm.\n\nLooking.")])
def test_reasoning_beside_a_call_is_kept_where_the_template_has_one_place_for_it(text, kept):
    body = (
        "{% if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% endif %}"
        "<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    )
    messages = [*HELLO, CALL | {"content": text, "reasoning_content": "Hm."}, *said("tool sunny")]
    assert f"<|message|>{kept}<|end|>" in Model("{{ tools | tojson }}" + each(body)).text(
        messages, tools=[WEATHER]
    )


@pytest.mark.parametrize("ending", ["\n\n\n", "\r\n", "\r\n\r\n", "\n  \n"])
def test_a_template_from_an_editor_is_the_clean_one(ending):
    clean = each("{{ m.role }}:\n{{ m.content }}\n") + "bot: "
    saved = "\ufeff" + clean.replace("\n", "\r\n" if "\r" in ending else "\n") + ending
    assert Model(source=saved).text() == "user:\nHello\nbot: "


def test_spaces_after_a_templates_last_tag_do_not_end_the_prompt():
    assert Model(source=CHATML + "  \n").text() == Model().text()


def test_a_file_with_no_template_gets_a_plain_one_and_a_note(capsys):
    model = Model(None)
    assert model.text() == model.text() == Model().text()
    assert capsys.readouterr().err.count("no chat template") == 1
    kinds = np.array([NORMAL] * 256 + [NORMAL, CONTROL, NORMAL, NORMAL, NORMAL, CONTROL, CONTROL])
    gemma = Model(None, ["<start_of_turn>", "<end_of_turn>"], token_type=kinds)
    assert gemma.text() == "<start_of_turn>user\nHello<end_of_turn>\n<start_of_turn>model\n"
