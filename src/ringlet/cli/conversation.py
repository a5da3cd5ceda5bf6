"""A conversation's messages and settings, and the prompts that follow from them."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

from ringlet.errors import ContextError, InputError
from ringlet.llm.generation import Generation
from ringlet.llm.loaded_model import LoadedModel
from ringlet.llm.options import GenerationParams, Options
from ringlet.progress import note
from ringlet.text import ChatOptions, Prompt, TokenLimit, resolve_chat_params

Message = dict[str, Any]  # in OpenAI's form
ROOM = 0.7  # the share of the context that a shortened history may fill


@dataclass
class Conversation:
    model: LoadedModel
    flags: Options
    chat_flags: ChatOptions
    system: str | None
    shows_thinking: bool  # whether the output can set the thinking apart from the answer
    options: Options = field(default_factory=Options)  # These two override the flags.
    thinking: ChatOptions = field(default_factory=ChatOptions)
    turns: list[Message] = field(default_factory=list)
    skipped: int = 0  # the first turns, which no longer fit the context

    @property
    def params(self) -> GenerationParams:
        return self.model.generation_params(self.flags, self.options)

    @property
    def opening(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def restart(self, turns: list[Message]) -> None:
        self.turns, self.skipped = turns, 0

    def raw_prompt(self, text: str) -> Prompt:
        ids = self.model.tokenizer.encode(text)
        return self.model.prompter.completion(ids, resolve_chat_params(self.chat_flags))

    def prompt(self, turns: list[Message]) -> Prompt:
        model, params = self.model, resolve_chat_params(self.chat_flags, self.thinking)
        if not self.shows_thinking and params == resolve_chat_params():
            return model.prompter.plain_chat([*self.opening, *turns])
        prompt = model.prompter.chat(
            [*self.opening, *turns], params, limit=TokenLimit.of_context(model.context)
        )
        # Plain output has the thinking too, unless a program will read the answer that a grammar shaped.
        return prompt if self.shows_thinking or params.constrains_answer else prompt._replace(parser=None)

    def fitted_prompt(self, turns: list[Message]) -> Prompt:
        """Leave out the oldest turns if the context is full, and enough of them for some replies to come."""
        context, last = self.model.context, len(turns) - 1

        def within(start: int, tokens: float) -> Prompt | None:
            try:
                prompt = self.prompt(turns[start:])
            except ContextError:
                return None
            return prompt if len(prompt.ids) < tokens else None

        if prompt := within(min(self.skipped, last), context):
            return prompt
        starts = [at for at in range(self.skipped, last) if turns[at]["role"] == "user"]
        start = [*starts, last][bisect_left(starts, True, key=lambda at: bool(within(at, ROOM * context)))]
        if not (prompt := within(start, context)):
            subject = "This message, with the system message," if self.system else "This message"
            raise InputError(
                f"{subject} is too long for the context of {context} tokens. The chat is as it was; "
                "send less, or start again with a larger -c."
            )
        self.skipped = start
        note(f"The context is full, so the first {start} messages are left out. /clear starts anew.")
        return prompt


def user_content(pictures: list[dict[str, Any]], text: str) -> str | list[dict[str, Any]]:
    return [*pictures, {"type": "text", "text": text}] if pictures else text


def as_message(generation: Generation) -> Message | None:
    """Return a reply as far as it got, or None if it has no text."""
    thinking = "".join(block.text for block in generation.blocks if block.kind == "thinking")
    message = {"role": "assistant", "content": "".join(generation.pieces)}
    if thinking:
        message["reasoning_content"] = thinking
    return message if thinking or message["content"] else None
