"""The chat's loop, and its commands."""

import re
import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ringlet.cli.chat.editor import Editor
from ringlet.cli.chat.files import load_messages, picture_part, save_messages, typed_path
from ringlet.cli.chat.markdown import MarkdownStream
from ringlet.cli.chat.replies import write_reply
from ringlet.cli.chat.settings import THINKING, describe, parse_option
from ringlet.cli.conversation import Conversation, Message, as_message, user_content
from ringlet.cli.signals import handling
from ringlet.cli.terminal import harmless, print_error, without_echo
from ringlet.errors import InputError
from ringlet.progress import note
from ringlet.text.special_tokens import checked

_KEYS = '''\
Alt-Enter        Start a new line. Or paste lines, or enclose them in """ marks
Up, Ctrl-R       Recall or search what you typed before
Ctrl-C           Stop a reply, or clear the line'''


class Session:
    def __init__(self, conversation: Conversation, pictures: Sequence[dict[str, Any]] = ()) -> None:
        self._conversation, self._model = conversation, conversation.model
        self._pictures = [*pictures]  # for the next message
        self._files: set[Path] = set()  # those that this chat saved or loaded, and so may overwrite

    def run(self, *, history: bool) -> None:
        model = self._model
        file_commands = [name for name, command in COMMANDS.items() if command.argument == "FILE"]
        editor = Editor(COMMANDS, file_commands, remember=history)
        note(f"{model.path.name} on {model.hardware}, with a context of {model.context} tokens.")
        note("/help lists the commands and keys. /exit or Ctrl-D leaves.")
        with handling(signal.SIGINT, signal.default_int_handler), without_echo():
            while True:
                try:
                    self.handle(editor.read())
                except KeyboardInterrupt:
                    continue
                except EOFError:
                    return

    def handle(self, line: str) -> None:
        """Run a command or answer a message. A path such as /etc/hosts is a message."""
        try:
            if command := re.fullmatch(r"(/[a-zA-Z?]+)(?:\s+(.*))?", checked(line), re.DOTALL):
                if (name := _ALIASES.get(command[1], command[1].lower())) not in COMMANDS:
                    raise InputError(f"There is no command {name}. See /help; a space before it sends it.")
                COMMANDS[name].run(self, command[2] or "")
            elif line:
                self._say(line if "\n" in line else line.strip())  # Pasted code keeps its indentation.
        except InputError as error:
            print_error(harmless(str(error)))
        except OSError as error:
            if not error.filename:  # The terminal or the pipe has gone.
                raise
            print_error(harmless(f"{error.filename}: {error.strerror}. Check the path and its permissions."))

    def _say(self, text: str) -> None:
        """Send a message. If it fails, its pictures go too, or every later message would fail with them."""
        conversation, pictures, self._pictures = self._conversation, self._pictures, []
        before = conversation.turns
        try:
            self._answer([*before, {"role": "user", "content": user_content(pictures, text)}])
        finally:
            if pictures and conversation.turns is before:
                note("The message got no reply, and its pictures are no longer attached.")

    def _answer(self, turns: list[Message]) -> None:
        """Make `turns` and their reply the conversation, unless the reply fails or stays empty."""
        conversation = self._conversation
        generation = write_reply(self._model, conversation.fitted_prompt(turns), conversation.params)
        if reply := as_message(generation):
            conversation.turns = [*turns, reply]

    def help(self, _: str) -> None:
        note("\n".join(f"{f'{name} {each.argument}':<17}{each.help}" for name, each in COMMANDS.items()))
        note(f"\n{_KEYS}")

    def system(self, text: str) -> None:
        conversation = self._conversation
        if text:
            conversation.system = None if text == "default" else text
        note(harmless(f"System message: {conversation.system or 'that of the template, if it has one'}"))

    def set(self, text: str) -> None:
        conversation = self._conversation
        if not text:
            return note(harmless(describe(conversation.params)))
        match text.split(maxsplit=1):  # These are Ollama's spellings.
            case ["system", *message]:
                return self.system("".join(message))
            case ["think", *level]:
                return self.think("".join(level))
            case ["nothink"]:
                return self.think("off")
        change = parse_option(text)
        params = self._model.generation_params(conversation.flags, conversation.options, change)
        if params.max_tokens is not None and params.max_tokens < 1:
            raise InputError(f"max_tokens cannot be {params.max_tokens}. Give 1 or more, or default.")
        conversation.options |= change
        note(harmless(describe(conversation.params, change)))

    def think(self, level: str) -> None:
        if (level := level.lower() or "on") not in THINKING:
            raise InputError(f"/think cannot be {level!r}. Give {', '.join(THINKING)}.")
        self._conversation.thinking = THINKING[level]
        note(f"Thinking: {level}" if self._model.prompter.may_think else "This model does not think.")

    def retry(self, _: str) -> None:
        turns = self._conversation.turns
        if not (questions := [at for at, turn in enumerate(turns) if turn["role"] == "user"]):
            raise InputError("There is no reply to retry. Send a message first.")
        self._answer(turns[: questions[-1] + 1])

    def image(self, name: str) -> None:
        self._model.require_sight()
        self._pictures.append(picture_part(path := typed_path(name)))
        note(harmless(f"{path.name} will go with your next message."))

    def save(self, name: str) -> None:
        if (path := typed_path(name).resolve()).exists() and path not in self._files:
            raise InputError(f"{path} exists, and this chat did not come from it. Choose another name.")
        save_messages(path, messages := self._conversation.opening + self._conversation.turns)
        self._files.add(path)
        note(harmless(f"Saved {len(messages)} messages to {path}."))

    def load(self, name: str) -> None:
        conversation, messages = self._conversation, load_messages(path := typed_path(name))
        parts = (part for each in messages if isinstance(each["content"], list) for part in each["content"])
        if any(part["type"] == "image_url" for part in parts):
            self._model.require_sight()
        has_system = bool(messages) and messages[0]["role"] == "system"
        conversation.system = messages[0]["content"] if has_system else None
        conversation.restart(messages[has_system:])
        self._files.add(path.resolve())
        note(harmless(f"Loaded {len(messages)} messages from {path}."))
        if conversation.shows_thinking and messages and messages[-1]["role"] == "assistant":
            with closing(MarkdownStream()) as stream:
                stream.write(messages[-1]["content"])

    def clear(self, _: str) -> None:
        self._conversation.restart([])
        self._pictures = []
        note("The chat is forgotten.")

    def exit(self, _: str) -> None:
        raise EOFError


class Command(NamedTuple):
    run: Callable[[Session, str], None]
    argument: str
    help: str


COMMANDS = {
    "/system": Command(Session.system, "TEXT", "Set the system message, or `default`. Alone, show it"),
    "/set": Command(Session.set, "NAME VALUE", "Set a sampling option, or `default`. Alone, list them"),
    "/think": Command(Session.think, "LEVEL", "Set thinking: on, off, default, or an effort from low to max"),
    "/retry": Command(Session.retry, "", "Answer the last message again"),
    "/image": Command(Session.image, "FILE", "Attach a picture to the next message"),
    "/save": Command(Session.save, "FILE", "Write the chat as JSON"),
    "/load": Command(Session.load, "FILE", "Replace the chat with a saved one"),
    "/clear": Command(Session.clear, "", "Forget the chat"),
    "/help": Command(Session.help, "", "Show this list"),
    "/exit": Command(Session.exit, "", "Leave, as Ctrl-D does"),
}
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}
