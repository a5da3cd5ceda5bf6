"""A chat and its wishes, into a prompt."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ringlet.errors import InputError
from ringlet.text import history
from ringlet.text.chat import ChatFormat, Message
from ringlet.text.history import Turn
from ringlet.text.tokenizer import Tokenizer


class Prompter:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self._format, self._tokenizer = chat_format, tokenizer

    def prompt(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        return self._encode(history.normalized(messages, late_system=self._takes_late_system), variables)

    def _encode(self, turns: list[Turn], variables: Mapping[str, Any]) -> list[int]:
        try:
            return self._format.encode(turns, **variables)
        except InputError:
            for system in True, False:
                with suppress(InputError):
                    return self._format.encode(history.alternating(turns, system=system), **variables)
            raise

    @cached_property
    def _takes_late_system(self) -> bool:
        roles = "user", "assistant", "system", "user"
        return self._shows("probe2", [{"role": role, "content": f"probe{i}"} for i, role in enumerate(roles)])

    def _shows(self, word: str, turns: list[Turn], **variables: object) -> bool:
        try:
            return word in self._format.render(turns, **variables)
        except InputError:
            return False
