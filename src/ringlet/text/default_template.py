"""Plain chat templates, chosen by name or, for a file that has none, by the markers in its vocabulary."""

import json
from collections.abc import Container
from typing import NamedTuple

from ringlet.errors import InputError


class Layout(NamedTuple):
    name: str
    marker: str | None  # a token that only this family has; without one it is chosen only by name
    header: str  # what opens a turn, with {} for the role
    end: str
    assistant: str = ""  # the header of an assistant's turn, if it is another
    reply: str = ""  # the header of the turn to be written, if that is another still

    @property
    def source(self) -> str:
        assistant = self.assistant or self.header.format("assistant")
        texts = self.header, assistant, self.end, self.reply or assistant
        header, assistant, end, reply = map(json.dumps, texts)
        return (
            f"{{% for m in messages %}}"
            f"{{{{ {assistant} if m.role == 'assistant' else {header}.format(m.role) }}}}"
            f"{{{{ m.content + {end} }}}}{{% endfor %}}{{{{ {reply} if add_generation_prompt }}}}"
        )


LAYOUTS = {  # The keys are llama.cpp's names.
    "chatml": Layout("ChatML", "<|im_start|>", "<|im_start|>{}\n", "<|im_end|>\n"),
    "llama3": Layout(
        "Llama 3", "<|start_header_id|>", "<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"
    ),
    "gemma": Layout(
        "Gemma", "<start_of_turn>", "<start_of_turn>{}\n", "<end_of_turn>\n", "<start_of_turn>model\n"
    ),
    "gpt-oss": Layout(
        "Harmony", "<|channel|>", "<|start|>{}<|message|>", "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>", "<|start|>assistant",
    ),
    "phi3": Layout("Phi-3", None, "<|{}|>\n", "<|end|>\n"),
    "phi4": Layout("Phi-4", None, "<|im_start|>{}<|im_sep|>", "<|im_end|>"),
    "zephyr": Layout("Zephyr", None, "<|{}|>\n", "</s>\n"),
    "granite": Layout("Granite", None, "<|start_of_role|>{}<|end_of_role|>", "<|end_of_text|>\n"),
}  # fmt: skip


def default_layout(special_tokens: Container[str]) -> Layout:
    """Like llama.cpp, fall back on ChatML."""
    return next((layout for layout in LAYOUTS.values() if layout.marker in special_tokens), LAYOUTS["chatml"])


def template_source(name_or_source: str) -> str:
    if "{{" in name_or_source or "{%" in name_or_source:
        return name_or_source
    if layout := LAYOUTS.get(name_or_source.strip().lower()):
        return layout.source
    raise InputError(
        f"--chat-template cannot be {name_or_source!r}; give Jinja or one of {', '.join(LAYOUTS)}, "
        "or leave it out to use the model's own."
    )
