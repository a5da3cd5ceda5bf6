"""Applies the file's chat template to messages.

Special tokens inside a message are escaped and encoded as plain text, so only the template can start a turn.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata
from ringlet.progress import note
from ringlet.text.default_template import default_layout
from ringlet.text.parsers import CALL_TAGS
from ringlet.text.probes import TOOL, marker, probe
from ringlet.text.special_tokens import SpecialTokens
from ringlet.text.template import render
from ringlet.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

# The application and the model write these roles, so their <think> and <tool_call> tags are not escaped.
_ROLES_THAT_WRITE_TAGS = ("system", "assistant")
_TOKEN_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_KEY = "tokenizer.chat_template"
_TRAILING_BLANKS = re.compile(r"(?:(?<![\r\n])[\r\n]|(?<=[%#]\}))\s*+\Z")  # lines, or spaces after a tag
# For each role, a chat that has it, and the index of its turn.
_ROLE_PROBES = {
    "user": (probe("user"), 0),
    "system": (probe("system", "user"), 0),
    "assistant": (probe("user", "assistant", "user"), 1),
    "tool": (probe("user", "call", "tool"), 2),
}


class ChatFormat:
    """One chat template. `for_tools` serves requests with tools, and in most files is the same."""

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, source: str | None = None) -> None:
        """A `source` replaces all the file's templates. The blank lines at its end are cut."""
        self._tokenizer = tokenizer
        vocabulary = tokenizer.vocabulary
        special = vocabulary.special_tokens
        controls = (text for text in special if vocabulary.is_control(special[text]))
        self._controls = SpecialTokens(text for text in controls if text not in CALL_TAGS)
        self._controls_and_tags = SpecialTokens(text for text in special if not text.isspace())
        self._token_variables = {
            variable: vocabulary.tokens[vocabulary.special_ids[role]]
            for role, variable in _TOKEN_VARIABLES.items()
            if role in vocabulary.special_ids
        }
        self._takes_parts: dict[str, bool] = {}
        given = _TRAILING_BLANKS.sub("", (source or "").removeprefix("\ufeff"))
        for_tools = "" if given else metadata.text(f"{_KEY}.tool_use", "")
        self.source = given or metadata.text(_KEY, "") or metadata.text(f"{_KEY}.default", "") or for_tools
        self._guessed = None if self.source else default_layout(special)
        self.source = self._guessed.source if self._guessed else self.source
        # A model that lacks the end token of its guessed template spells it out.
        self.stops = tuple({self._guessed.end.strip()} - special.keys()) if self._guessed else ()
        self.for_tools, self.needs_tools = self, False
        if for_tools:
            self.for_tools = other = copy.copy(self)
            other.source, other.for_tools, other.needs_tools, other._takes_parts = for_tools, other, True, {}

    def encode(self, messages: Sequence[Message], /, **variables: object) -> list[int]:
        """Return the prompt's ids for the assistant's next turn. `variables` are passed to the template."""
        return self._tokenizer.encode_escaped(self.render(messages, **variables))

    def render(self, messages: Sequence[Message], /, **variables: object) -> str:
        """Return the prompt as text, with the special tokens inside messages escaped."""
        self.check()
        return self._render([self._prepared(message) for message in checked_messages(messages)], variables)

    def check(self) -> None:
        """Raise `ModelError` if the template is broken, or unsafe on the smallest chat."""
        if guessed := self._guessed:
            self._guessed = None
            note(f"This model has no chat template, so the plain {guessed.name} format is used.")
        self._wants_parts("user")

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
        turn = _escaped(fields, self._controls if writes_tags else self._controls_and_tags)
        thought = turn.get("reasoning_content") if turn["role"] == "assistant" else None
        if thought and isinstance(thought, str) and self._wants_thinking_part():
            return _with_thinking_part(turn, thought)
        return self._shaped(turn)

    def _wants_thinking_part(self) -> bool:
        """Return whether the template reads earlier reasoning as a part of the content, as Mistral's do."""
        if "thinking" not in self._takes_parts:
            asked, answer, again = map(self._shaped, probe("user", "assistant", "user"))
            parts, text = _with_thinking_part(answer | {"content": ""}, marker(3)), ""
            with suppress(InputError, ModelError):
                text = self._render([asked, parts, again], {})
            self._takes_parts["thinking"] = f"[THINK]{marker(3)}" in text
        return self._takes_parts["thinking"]

    def _shaped(self, turn: dict[str, Any]) -> dict[str, Any]:
        return _as_parts(turn) if self._wants_parts(turn["role"]) else turn

    def _wants_parts(self, role: str) -> bool:
        """Return whether the template reads this role's content only as a list of parts."""
        role = role if role in _ROLE_PROBES else "user"
        if role not in self._takes_parts:
            turns, at = _ROLE_PROBES[role]
            turns = [turn if turn["role"] == role else self._shaped(turn) for turn in turns]

            def shows(own: dict[str, Any]) -> bool:
                with suppress(InputError, *[ModelError] * (role != "user")):
                    tools = {"tools": [TOOL]} if role == "tool" else {}
                    return marker(at) in self._render([*turns[:at], own, *turns[at + 1 :]], tools)
                return False

            self._takes_parts[role] = not shows(turns[at]) and shows(_as_parts(turns[at]))
        return self._takes_parts[role]

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """None, as in `transformers`, or an empty list for a template that always loops over its tools."""
        variables = {"messages": probe("user"), "add_generation_prompt": True, **self._token_variables}
        for tools in None, list[Any]():
            with suppress(InputError):
                render(self.source, variables | {"tools": tools})
                return tools
        return None

    def _render(self, turns: list[Any], variables: Mapping[str, object]) -> str:
        tools = [TOOL] if self.needs_tools else self._no_tools  # A request's own tools replace the probe's.
        defaults = {"tools": tools, "documents": None, "add_generation_prompt": True, **self._token_variables}
        return render(self.source, defaults | _escaped(variables, self._controls) | {"messages": turns})


def _as_parts(turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _with_thinking_part(turn: dict[str, Any], thought: str) -> dict[str, Any]:
    return turn | {"content": [{"type": "thinking", "thinking": thought}, *_as_parts(turn)["content"]]}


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
