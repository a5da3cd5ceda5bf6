"""A plain chat template for a file that has none, chosen by the markers in its vocabulary."""

import json
from collections.abc import Container
from typing import NamedTuple


class Layout(NamedTuple):
    name: str
    marker: str  # a token that only this family has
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


_LAYOUTS = [
    Layout("ChatML", "<|im_start|>", "<|im_start|>{}\n", "<|im_end|>\n"),
    Layout("Llama 3", "<|start_header_id|>", "<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"),
    Layout("Gemma", "<start_of_turn>", "<start_of_turn>{}\n", "<end_of_turn>\n", "<start_of_turn>model\n"),
    Layout(
        "Harmony", "<|channel|>", "<|start|>{}<|message|>", "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>", "<|start|>assistant",
    ),
]  # fmt: skip


def default_layout(special_tokens: Container[str]) -> Layout:
    """Like llama.cpp, fall back on ChatML."""
    return next((layout for layout in _LAYOUTS if layout.marker in special_tokens), _LAYOUTS[0])
