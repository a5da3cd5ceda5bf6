"""Streams replies to stdout, for one prompt or for a terminal chat."""

import signal
import sys
from contextlib import suppress
from dataclasses import replace

from ringlet.cli.signals import handling
from ringlet.cli.terminal import print_error, print_stream
from ringlet.errors import InputError
from ringlet.llm.generation import Generation
from ringlet.llm.loaded_model import LoadedModel
from ringlet.llm.options import GenerationParams
from ringlet.progress import note
from ringlet.text import Prompt


class Conversation:
    def __init__(self, model: LoadedModel, params: GenerationParams, system: str | None) -> None:
        self._model = model
        self._params = replace(params, cache_prompt=True)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def complete(self, text: str) -> None:
        self._write_reply(Prompt(self._model.tokenizer.encode(text)))

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": text}
        prompt = self._model.prompter.plain_chat([*self._opening, *self._turns, question])
        if reply := self._write_reply(prompt):
            self._turns += [question, {"role": "assistant", "content": reply}]

    def chat(self) -> None:
        model = self._model
        _enable_line_editing()
        note(f"{model.path.name} on {model.hardware}, with a context of {model.context} tokens.")
        note("Ctrl-C stops a reply, /clear forgets the chat, and /exit or Ctrl-D leaves.")
        while (line := _read_line()) != "/exit":
            if line == "/clear":
                self._turns.clear()
            elif line:
                try:
                    with suppress(KeyboardInterrupt), handling(signal.SIGINT, signal.default_int_handler):
                        self.answer(line)
                except InputError as error:
                    print_error(f"{error} /clear forgets the chat." if self._turns else str(error))

    def _write_reply(self, prompt: Prompt) -> str:
        """Print a reply and return its text. In a chat, Ctrl-C ends the reply early."""
        driver = self._model.driver
        with (
            driver.generating([prompt], self._params) as (generation,),
            suppress(KeyboardInterrupt),
        ):
            print_stream(driver.pieces(generation))
        if generation.finish_reason == "length" and len(generation.tokens) != self._params.max_tokens:
            note(f"The reply filled the context of {self._model.context} tokens. Raise -c for a longer one.")
        note(_speed(generation))
        return "".join(generation.pieces)


def _speed(generation: Generation) -> str:
    """Format the speed line. The first token comes from prefill, so the decode rate omits it."""
    drawn = len(generation.tokens)
    read = generation.prompt_tokens - generation.cached_tokens
    prompt = _rate(read if drawn or generation.finish_reason else 0, generation.prefill_seconds)
    reply = _rate(drawn - 1, generation.decode_seconds)
    request = generation.request
    drafts = f"; drafts: {request.accepted} of {request.drafted} accepted" if request.drafted else ""
    return f"prompt: {generation.prompt_tokens} tokens{prompt}; reply: {drawn} tokens{reply}{drafts}"


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens > 0 and seconds > 0 else ""


def _enable_line_editing() -> None:
    if sys.platform != "win32":  # whose console edits lines by itself
        with suppress(ImportError):
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines stay one message


def _read_line() -> str:
    print(file=sys.stderr)
    try:
        return input("> " if sys.stdout.isatty() else "").strip()
    except EOFError:
        print(file=sys.stderr)
        return "/exit"
