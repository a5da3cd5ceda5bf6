"""OpenAI's Completions API, which continues text or token ids with no chat template."""

import codecs
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from ringlet.engine import MAX_LOGPROBS, Logprob
from ringlet.errors import InputError
from ringlet.server.dialects.base import Choice, Event
from ringlet.server.dialects.choices import ChoicesBody, ChoicesDialect
from ringlet.server.dialects.request import GenerationRequest, Infill, Integer, Items, Json
from ringlet.text import Block


class CompletionsBody(ChoicesBody):
    prompt: str | Items[Integer] | Items[str | Items[Integer]]
    logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool | None = None
    suffix: str | None = None


class TextOffsets:
    """Finds the character at which each token starts. The pieces of one character share its offset."""

    def __init__(self) -> None:
        self._utf8, self._length = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0

    def add(self, spelling: bytes) -> int:
        if spelling and not 0x80 <= spelling[0] < 0xC0:  # An unfinished character ends here, as U+FFFD.
            self._length += len(self._utf8.decode(b"", final=True))
        start = self._length
        self._length += len(self._utf8.decode(spelling))
        return start

    def add_prompt(self, spellings: list[bytes], length: int) -> list[int]:
        """Add a prompt whose text has `length` characters. That text lacks a leading BOS and added space."""
        starts = [*map(self.add, spellings)]
        omitted = self._length + len(self._utf8.decode(b"", final=True)) - length
        self._length = length
        return [max(start - omitted, 0) for start in starts]


class Completions(ChoicesDialect):
    body_model = CompletionsBody
    body: CompletionsBody
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"
    empty_fields: ClassVar[Json] = {"text": ""}

    def to_request(self) -> GenerationRequest:
        body = self.body
        prompt: Any = body.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if is_batch else [prompt]
        if body.suffix:
            if body.echo or len(prompts) > 1 or not isinstance(prompts[0], str):
                raise InputError("suffix works only with one prompt of text, and without echo.")
            prompts = [Infill(prompts[0], body.suffix)]
        logprobs = body.logprobs is not None
        self._offsets: dict[int, TextOffsets] = {}  # for each choice that has started
        return GenerationRequest(
            body.options(),
            chat=body.chat_options(),
            prompts=prompts,
            n=body.n or 1,
            logprobs=logprobs,
            prompt_logprobs=logprobs and bool(body.echo),
        )

    def full_choice(self, choice: Choice) -> Json:
        return self._fields(choice, choice.generation.reply().text)

    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterator[Event]:
        yield self.chunk(choice, self._fields(choice, text))

    def last_fields(self, choice: Choice) -> Json:
        return self._fields(choice, "")

    def _fields(self, choice: Choice, text: str) -> Json:
        request, scored = choice.generation.request, list[tuple[int, Logprob | None]]()
        echoes = self.body.echo and choice.index not in self._offsets
        counter, offsets = self._offsets.setdefault(choice.index, TextOffsets()), list[int]()
        if echoes:
            prompt = request.token_ids[: request.prompt_length]
            text = (echoed := self.tokenizer.decode(prompt)) + text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        if echoes:
            scored += zip(prompt, [None, *(request.prompt_logprobs or [])], strict=False)
            offsets += counter.add_prompt([*map(self.bytes_of, prompt)], len(echoed))
        for token, logprob in self.new_logprobs(choice):
            scored.append((token, logprob))
            is_shown = (spelling := self.bytes_of(token)) and not self.tokenizer.vocabulary.is_control(token)
            offsets.append(counter.add(spelling if is_shown else b""))
        logprobs = {
            "tokens": [self._word(token) for token, _ in scored],
            "text_offset": offsets,
            "token_logprobs": [score and score.logprob for _, score in scored],
            "top_logprobs": [score and self._alternatives(token, score) for token, score in scored],
        }
        return {"text": text, "logprobs": logprobs}

    def _alternatives(self, token: int, score: Logprob) -> dict[str, float]:
        """Map token text to logprob. Partial UTF-8 tokens can share a text; the likeliest one keeps it."""
        ranked = [*score.top_logprobs[: self.body.logprobs], (token, score.logprob)]
        alternatives: dict[str, float] = {}
        for other, logprob in ranked:
            alternatives.setdefault(self._word(other), logprob)
        return alternatives

    def _word(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="replace")
