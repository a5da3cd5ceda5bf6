"""OpenAI's Completions API, which continues text or token ids with no chat template."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from pydantic import Field

from ringlet.engine import MAX_LOGPROBS, Logprob
from ringlet.errors import InputError
from ringlet.server.dialects.base import Choice, Event
from ringlet.server.dialects.choices import ChoicesBody, ChoicesDialect
from ringlet.server.dialects.request import GenerationRequest, Json
from ringlet.text import Block


class CompletionsBody(ChoicesBody):
    prompt: str | list[int] | list[str | list[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool | None = None
    suffix: str | None = None


class Completions(ChoicesDialect):
    body_model = CompletionsBody
    body: CompletionsBody
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def to_request(self) -> GenerationRequest:
        body = self.body
        if body.suffix:
            raise InputError(
                "suffix is not supported; put the model's fill-in-the-middle tokens in the prompt."
            )
        prompt: Any = body.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        logprobs = body.logprobs is not None
        self._offsets: dict[int, int] = {}  # each started choice's next `text_offset`
        return GenerationRequest(
            body.options(),
            chat=body.chat_options(),
            prompts=prompt if is_batch else [prompt],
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
        if self.body.echo and choice.index not in self._offsets:
            prompt = request.token_ids[: request.prompt_length]
            text = self.tokenizer.decode(prompt) + text
            scored += zip(prompt, [None, *(request.prompt_logprobs or [])], strict=False)
        start = self._offsets.setdefault(choice.index, 0)
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        scored += self.new_logprobs(choice)
        words = [self._word(token) for token, _ in scored]
        *offsets, self._offsets[choice.index] = accumulate(map(len, words), initial=start)
        logprobs = {
            "tokens": words,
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
