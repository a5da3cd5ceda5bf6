"""Reads the user's messages, with line editing, history, completion and paste."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ringlet.progress import note

QUOTES = '"""'  # as in Ollama, these enclose a message of several lines
_OPENED = re.compile(rf"\s*(/(?:set\s+)?system\s+)?{QUOTES}(.*)", re.DOTALL)

_KEYS = KeyBindings()


@_KEYS.add("enter")
def _send(event: KeyPressEvent) -> None:
    if (opened := _OPENED.match(event.current_buffer.text)) and QUOTES not in opened[2]:
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()


@_KEYS.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


class Editor:
    def __init__(self, commands: Collection[str], file_commands: Collection[str], *, remember: bool) -> None:
        self._session = PromptSession[str](
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_KEYS,
            history=_history() if remember else InMemoryHistory(),
            completer=_Commands(commands, file_commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
        )

    def read(self) -> str:
        """Return what was typed. Ctrl-C raises `KeyboardInterrupt`, and Ctrl-D `EOFError`."""
        print(file=sys.stderr)
        try:
            text = self._session.prompt()
        except KeyboardInterrupt:
            if not self._session.default_buffer.text:
                note("/exit or Ctrl-D leaves.")
            raise
        if opened := _OPENED.match(text):
            inner, closed, rest = opened[2].partition(QUOTES)
            if closed and not rest.strip():
                text = (opened[1] or "") + inner
        return text.strip("\n").rstrip()


def _history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ringlet" / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        note(f"{path}: {error.strerror}. The history of typed lines will not be kept.")
        return InMemoryHistory()
    return FileHistory(path)


class _Commands(Completer):
    def __init__(self, commands: Collection[str], file_commands: Collection[str]) -> None:
        self._commands, self._file_commands = commands, file_commands

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterator[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if word and not space:
            yield from (Completion(name, -len(word)) for name in self._commands if name.startswith(word))
        elif word in self._file_commands:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), event)
