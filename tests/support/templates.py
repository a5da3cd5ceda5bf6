"""A small template in each syntax, as strict as the published ones, and a vocabulary for them all."""

import numpy as np

from tests.support.vocabularies import CHATML, vocabulary

_CHATML_WITH = """\
{% set ns = namespace(asked=-1) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{% if ns.asked < 0 %}{{ raise_exception('No user query found.') }}{% endif %}
{% if reasoning_effort is defined and reasoning_effort not in ('low', 'medium', 'xhigh') %}
{{ raise_exception('Unknown effort.') }}{% endif %}
{% if tools or reasoning_effort %}<|im_start|>system
{{ reasoning_effort }}{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role not in ('user', 'assistant', 'tool') and (m.role != 'system' or not loop.first) %}
{{ raise_exception('System message must be at the beginning.') }}{% endif %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index0 > ns.asked %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}{% for call in m.tool_calls %}CALL{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% else %}OPENING{% endif %}"""

QWEN_XML = _CHATML_WITH.replace("OPENING", "<think>\n").replace(
    "CALL",
    "<tool_call>\n<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
)
HERMES = _CHATML_WITH.replace("OPENING", "").replace(
    "CALL", "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
)
LLAMA3 = """\
{{ tools | tojson }}{% for m in messages %}<|start_header_id|>{{ m.role }}
{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at once.') }}{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {}}{% endfor %}<|im_end|>
{%- endfor %}<|start_header_id|>assistant
"""
HARMONY = """\
{{ tools | tojson }}{% set last = namespace(called=false) %}
{%- for m in messages %}
{%- if m.role == 'tool' and not last.called %}{{ raise_exception('A result with no call.') }}{% endif %}
{%- if m.role == 'assistant' %}{% set last.called = 'tool_calls' in m %}{% endif -%}
<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>
{%- endfor %}<|start|>assistant"""
TEMPLATES = {"xml": QWEN_XML, "hermes": HERMES, "llama3": LLAMA3, "harmony": HARMONY, "taught": CHATML}

_TAGS = ["<tool_call>", "</tool_call>"]
_CONTROLS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
_STRADDLING = ["=functions.wea"]  # ends an opener and begins a name


def marked_vocabulary(template):
    metadata = vocabulary(words=[*_TAGS, *_CONTROLS, *_STRADDLING], template=template)
    kinds = [4] * len(_TAGS) + [3] * len(_CONTROLS) + [1]
    metadata["tokenizer.ggml.token_type"][-len(kinds) :] = np.array(kinds)
    return metadata


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"})
CLOCK = tool("clock")
