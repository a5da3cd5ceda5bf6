"""Messages into a prompt, by the file's own template.

Only the template may frame a turn: a marker inside a message is encoded as the plain text that it is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata
from ringlet.text.special_tokens import SpecialTokens
from ringlet.text.template import render
from ringlet.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

# These roles speak for the application and the model, whose <think> and <tool_call> tags are meant.
_ROLES_THAT_WRITE_TAGS = ("system", "assistant")
_TOKEN_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatFormat:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> None:
        self.source = source or metadata.text("tokenizer.chat_template", default="")
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        special_tokens = vocabulary.special_tokens
        self._controls = SpecialTokens(
            text for text, token in special_tokens.items() if vocabulary.is_control(token)
        )
        self._controls_and_tags = SpecialTokens(text for text in special_tokens if not text.isspace())
        self._token_variables = {
            variable: vocabulary.tokens[vocabulary.special_ids[role]]
            for role, variable in _TOKEN_VARIABLES.items()
            if role in vocabulary.special_ids
        }

    def encode(self, messages: Sequence[Message], /, **variables: object) -> list[int]:
        """The ids that ask for the assistant's next turn. `variables` reach the template, as `tools` does."""
        return self._tokenizer.encode_escaped(self.render(messages, **variables))

    def render(self, messages: Sequence[Message], /, **variables: object) -> str:
        """The same as text, in which the messages' own markers are quoted."""
        if not self.source:
            raise ModelError("This model has no chat template. Give a raw prompt (--raw, or generate()).")
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._token_variables}
        prepared = {"messages": [self._prepared(message) for message in checked_messages(messages)]}
        return render(self.source, defaults | _escaped(variables, self._controls) | prepared)

    def escape(self, text: str) -> str:
        """An assistant's words, to follow what `render` gave."""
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
    """Parts are joined before quoting, or a marker could be assembled from two of them."""
    match content:
        case str():
            return content
        case [*parts] if all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts):
            return "".join(part["text"] for part in parts)
    raise InputError("A message's content is not text. Give a string, or a list of text parts.")


def _escaped(value: object, special_tokens: SpecialTokens) -> Any:
    """A copy made of JSON's types alone, so the template is handed no object whose methods it could call."""
    match value:
        case str():
            return special_tokens.escape(value)
        case None | bool():
            return value
        case int() | float():
            return int(value) if isinstance(value, int) else float(value)  # not a subclass, such as an enum
        case Mapping():
            return {
                _escaped(key, special_tokens): _escaped(item, special_tokens) for key, item in value.items()
            }
        case list() | tuple():
            return [_escaped(item, special_tokens) for item in value]
    raise InputError(f"A message holds a {type(value).__name__}. Use only strings, numbers, lists and dicts.")
