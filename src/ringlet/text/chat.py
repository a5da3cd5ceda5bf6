"""Applies the file's chat template to messages.

Special tokens inside a message are escaped and encoded as plain text, so only the template can start a turn.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata
from ringlet.text.special_tokens import SpecialTokens
from ringlet.text.template import render
from ringlet.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

# The application and the model write these roles, so their <think> and <tool_call> tags are not escaped.
_ROLES_THAT_WRITE_TAGS = ("system", "assistant")
_TOKEN_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatFormat:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> None:
        self.source = source or metadata.text("tokenizer.chat_template", default="")
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        special = vocabulary.special_tokens
        self._controls = SpecialTokens(text for text in special if vocabulary.is_control(special[text]))
        self._controls_and_tags = SpecialTokens(text for text in special if not text.isspace())
        self._token_variables = {
            variable: vocabulary.tokens[vocabulary.special_ids[role]]
            for role, variable in _TOKEN_VARIABLES.items()
            if role in vocabulary.special_ids
        }

    def encode(self, messages: Sequence[Message], /, **variables: object) -> list[int]:
        """Return the prompt's ids for the assistant's next turn. `variables` are passed to the template."""
        return self._tokenizer.encode_escaped(self.render(messages, **variables))

    def render(self, messages: Sequence[Message], /, **variables: object) -> str:
        """Return the prompt as text, with the special tokens inside messages escaped."""
        if not self.source:
            raise ModelError("This model has no chat template. Give a raw prompt (--raw, or generate()).")
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._token_variables}
        prepared = {"messages": [self._prepared(message) for message in checked_messages(messages)]}
        return render(self.source, defaults | _escaped(variables, self._controls) | prepared)

    def escape(self, text: str) -> str:
        """Escape assistant text that will be appended to the output of `render`."""
        return self._controls.escape(text)

    def _prepared(self, message: Message) -> Any:
        fields = {key: value for key, value in message.items() if value is not None}
        fields["content"] = text_of(fields.get("content", ""))
        if "reasoning" in fields:
            fields.setdefault("reasoning_content", fields["reasoning"])
        if "reasoning_content" in fields and not fields["content"]:  # gpt-oss refuses the two together
            fields.setdefault("thinking", fields["reasoning_content"])
        writes_tags = fields["role"] in _ROLES_THAT_WRITE_TAGS
        return _escaped(fields, self._controls if writes_tags else self._controls_and_tags)


def checked_messages(messages: Sequence[Message]) -> Sequence[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"A chat needs a list of messages. Give one such as [{_EXAMPLE}].")
    for message in messages:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"A message has no role. Write each like {_EXAMPLE}.")
        if message.get("content") is None and message.get("tool_calls") is None:
            raise InputError(f"A message has no content. Write each like {_EXAMPLE}.")
    return messages


def text_of(content: Any) -> str:
    """Join content parts. This precedes escaping, or two parts could combine into a special token."""
    match content:
        case str():
            return content
        case [*parts] if all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
            return "".join(part["text"] for part in parts)
    raise InputError("A message's content is not text. Give a string, or a list of text parts.")


def _escaped(value: object, tokens: SpecialTokens) -> Any:
    """Escape all strings, copying into plain JSON types so that a template cannot call foreign methods."""
    match value:
        case str():
            return tokens.escape(value)
        case None | bool():
            return value
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)  # not a subclass, such as an enum
        case Mapping():
            return {_escaped(key, tokens): _escaped(item, tokens) for key, item in value.items()}
        case list() | tuple():
            return [_escaped(item, tokens) for item in value]
    raise InputError(f"A message holds a {type(value).__name__}. Use only strings, numbers, lists and dicts.")
