"""llama-server's own /completion and /infill."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from ringlet.engine import MAX_LOGPROBS
from ringlet.server.dialects.base import Choice, Dialect, Event
from ringlet.server.dialects.choices import timings
from ringlet.server.dialects.request import (
    GenerationRequest,
    Infill,
    Integer,
    Items,
    Json,
    RawPrompt,
    RequestBody,
    StrictModel,
)
from ringlet.text import Block

MAX_RESPONSE_FIELDS = 256


class NativeBody(RequestBody):
    n_cmpl: Integer | None = Field(None, ge=1)
    n_probs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_tokens: bool | None = None
    timings_per_token: bool | None = None
    response_fields: Items[str] | None = Field(None, max_length=MAX_RESPONSE_FIELDS)


class CompletionBody(NativeBody):
    prompt: str | Items[Integer | str] | Items[str | Items[Integer | str]]

    def prompts(self) -> list[RawPrompt]:
        """A list that holds an id is one prompt, and any other list a batch."""
        prompt: Any = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not any(isinstance(each, int) for each in prompt)
        return [*prompt] if is_batch else [prompt]


class ExtraFile(StrictModel):
    text: str
    filename: str = "tmp"


class InfillBody(NativeBody):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] | None = Field(None, max_length=1024)
    prompt: str | None = None

    def prompts(self) -> list[RawPrompt]:
        files = tuple((file.filename, file.text) for file in self.input_extra or ())
        return [Infill(self.input_prefix, self.input_suffix, self.prompt or "", files)]


class NativeCompletion(Dialect):
    body_model: ClassVar[type[RequestBody]] = CompletionBody
    body: CompletionBody | InfillBody

    def to_request(self) -> GenerationRequest:
        body, options = self.body, self.body.options()
        # With a limit of 0 the engine would skip the prompt, which editors send to fill the cache.
        self._only_caches, self._streamed = options["max_tokens"] == 0, dict[int, int]()
        options["max_tokens"] = 1 if self._only_caches else options["max_tokens"]
        chat, n = body.chat_options(), body.n_cmpl or 1
        return GenerationRequest(options, chat=chat, prompts=body.prompts(), n=n, logprobs=bool(body.n_probs))

    def full_response(self) -> Json | list[Json]:
        replies = [self._last(choice, choice.generation.reply().text) for choice in self.choices]
        return replies if len(replies) > 1 else replies[0]

    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterator[Event]:
        if not self._only_caches:
            line = self._piece(choice, text)
            yield line | {"timings": timings(choice.generation)} if self.body.timings_per_token else line

    def stream_end(self) -> Iterator[Event]:
        return (self._last(choice, "") for choice in self.choices)

    def _piece(self, choice: Choice, text: str) -> Json:
        generation, start = choice.generation, self._streamed.get(choice.index, 0)
        tokens = [] if self._only_caches else generation.tokens[start:]
        self._streamed[choice.index] = start + len(tokens)
        piece = {
            "index": choice.index,
            "content": "" if self._only_caches else text,
            "tokens": tokens if self.streams or self.body.return_tokens else [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": start + len(tokens),
            "tokens_evaluated": generation.prompt_tokens,
        }
        if self.body.n_probs and not self._only_caches:
            piece["completion_probabilities"] = self.new_token_logprobs(choice, self.body.n_probs, ids=True)
        return piece

    def _last(self, choice: Choice, text: str) -> Json:
        generation = choice.generation
        word = generation.text.writer.stops.matched or ""
        reply = self._piece(choice, text) | {
            "stop": True,
            "model": self.model,
            "prompt": self.tokenizer.decode(generation.request.token_ids[: generation.prompt_tokens]),
            "tokens_cached": generation.prompt_tokens + len(generation.tokens),
            "stop_type": "limit" if generation.finish_reason == "length" else "word" if word else "eos",
            "stopping_word": word,
            "has_new_line": any("\n" in piece for piece in generation.pieces),
            "timings": timings(generation),
        }
        return _selected(reply, self.body.response_fields) if self.body.response_fields else reply


class NativeInfill(NativeCompletion):
    body_model = InfillBody


def _selected(reply: Json, paths: list[str]) -> Json:
    """Keep the values at paths such as `timings/prompt_n`, each under its whole path."""
    fields = reply | {f"timings/{name}": value for name, value in reply["timings"].items()}
    return {path: fields[path] for path in paths if path in fields}
