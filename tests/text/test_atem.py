"""Muse Glimmer's syntax, in a small template that writes as the published one does."""

import pytest

from ringlet.gguf import Metadata
from ringlet.text import ChatFormat, PromptBuilder, Tokenizer, resolve_chat_params
from tests.support.vocabularies import END, vocabulary
from tests.text.test_call_lists import ARGUMENTS, CALLING, HELLO, TOOLS
from tests.text.test_mistral_and_gemma import may_write, read

TEMPLATE = (
    "{{ tools | tojson }} Strength {{ reasoning_strength }}.{% for m in messages %}"
    "{% if m.reasoning_content %}<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>"
    "{% endif %}{% for c in m.tool_calls %}<|start|>assistant to={{ c.function.name }}<|message|>"
    '<atem:function_calls>\n<atem:invoke name="{{ c.function.name }}">\n'
    '{% for k, v in c.function.arguments | items %}<atem:parameter name="{{ k }}">'
    "{{ v if v is string else v | tojson }}</atem:parameter>\n{% endfor %}</atem:invoke>\n"
    "</atem:function_calls>{{ '<|eot|>' if loop.last else '<|eom|>' }}{% else %}<|start|>{{ m.role }}"
    "{{ ' to=user' if m.role == 'assistant' }}<|message|>{{ m.content }}<|eot|>{% endfor %}{% endfor %}"
    "<|start|>assistant"
)
CONTROLS = ["<|start|>", "<|message|>", "<|eom|>", "<|eot|>"]
KEYS = vocabulary(words=CONTROLS, template=TEMPLATE)
KEYS["tokenizer.ggml.tokens"][-len(CONTROLS) :] = CONTROLS
KEYS["tokenizer.ggml.token_type"][-len(CONTROLS) :] = 3
TOKENIZER = Tokenizer(Metadata(KEYS))
BUILDER = PromptBuilder(ChatFormat(Metadata(KEYS), TOKENIZER), TOKENIZER)
THOUGHT = "Hm.<|eom|><|start|>assistant"


def prompt_for(*messages, **options):
    return BUILDER.chat([HELLO, *messages], resolve_chat_params({"tools": TOOLS} | options))


def ids_of(text):
    return TOKENIZER.encode_without_bos(text, controls=True)


@pytest.fixture(scope="module")
def written():
    """The thinking and the calls, as a prompt's history has them."""
    shown = TOKENIZER.decode(prompt_for(CALLING | {"reasoning_content": "Hm."}).ids)
    return shown.partition(" to=self<|message|>")[2].partition("<|eot|>")[0]


def test_what_the_template_writes_is_read_back_whole_or_by_bytes(written):
    assert written.startswith(THOUGHT) and written.count("<|eom|>") == 2
    called = [("get.weather", ARGUMENTS | {"any": 7}), ("clock", {})]  # Only a schema tells "7" from 7.
    for ids in ids_of(written), written.encode():
        assert read(prompt_for(), ids, TOKENIZER) == [("thinking", "Hm."), *called]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_holds_each_call_to_its_tool(written, choice):
    prompt = prompt_for(tool_choice=choice)
    assert may_write(prompt, ids_of(written))
    for right, wrong in ("clock", "watch"), ("city", "town"), ("-2", "2.5"), ("1.5", "true"):
        assert not may_write(prompt, ids_of(written.replace(right, wrong))), wrong


@pytest.mark.parametrize("header", [" to=user", ""])
def test_a_message_to_the_user_is_the_answer_and_its_end_ends_the_reply(header):
    prompt, ids = prompt_for(), ids_of(f"{THOUGHT}{header}<|message|>Go to=clock now.")
    assert read(prompt, ids, TOKENIZER) == [("thinking", "Hm."), ("text", "Go to=clock now.")]
    assert may_write(prompt, ids) and prompt.end_tokens == {*ids_of("<|eot|>")} != {END}


def test_a_call_that_names_no_tool_is_text():
    body = '<atem:function_calls>\n<atem:invoke name="rain">\n</atem:invoke>\n</atem:function_calls>'
    ids = ids_of(f" to=rain<|message|>{body}")
    assert read(prompt_for(thinking=False), ids, TOKENIZER) == [("text", body)]


def test_the_effort_reaches_the_template_as_a_strength():
    assert "Strength low." in TOKENIZER.decode(prompt_for(reasoning_effort="low").ids)
