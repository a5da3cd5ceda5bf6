"""The parts that OpenAI's Chat Completions and Completions APIs share."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from pydantic import AliasChoices, Field

from ringlet.llm.generation import Generation
from ringlet.server.dialects.base import Choice, Dialect, Event
from ringlet.server.dialects.request import Integer, Json, RequestBody, StrictModel


class StreamOptions(StrictModel):
    include_usage: bool | None = None


class ChoicesBody(RequestBody):
    n: Integer | None = Field(None, ge=1, validation_alias=AliasChoices("n", "n_cmpl"))
    n_cmpl: Integer | None = None  # llama-server's name for n
    stream_options: StreamOptions | None = None
    timings_per_token: bool | None = None
    return_progress: bool | None = None


class ChoicesDialect(Dialect):
    body: ChoicesBody
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_fields: ClassVar[Json]  # of a chunk that adds no text

    @abstractmethod
    def full_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def last_fields(self, choice: Choice) -> Json: ...

    def full_response(self) -> Json:
        choices = [
            {"index": c.index, **self.full_choice(c), "finish_reason": c.generation.finish_reason}
            for c in self.choices
        ]
        return self._envelope(self.response_object, choices) | self._totals()

    def chunk(self, choice: Choice, fields: Json) -> Json:
        chunk = self._envelope(self.chunk_object, [{"index": choice.index, "finish_reason": None, **fields}])
        return chunk | {"timings": timings(choice.generation)} if self.body.timings_per_token else chunk

    def new_events(self) -> Iterator[Event]:
        if self.body.return_progress:
            yield from filter(None, map(self._progress, self.choices))
        yield from super().new_events()

    def _progress(self, choice: Choice) -> Json | None:
        """Return llama-server's `prompt_progress`, if more of the prompt has been read since the last."""
        generation = choice.generation
        if (processed := generation.processed_tokens) <= choice.processed:
            return None
        choice.processed = processed
        progress = {
            "total": generation.prompt_tokens,
            "cache": generation.cached_tokens,
            "processed": processed,
            "time_ms": round(1e3 * generation.prefill_seconds),
        }
        return self.chunk(choice, self.empty_fields) | {"prompt_progress": progress}

    def stream_end(self) -> Iterator[Event]:
        for choice in self.choices:
            fields = self.last_fields(choice) | {"finish_reason": choice.generation.finish_reason}
            yield self.chunk(choice, fields) | {"timings": timings(choice.generation)}
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | self._totals()
        yield "[DONE]"

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        id = f"{self.id_prefix}-{self.id}"
        return {"id": id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _totals(self) -> Json:
        generations = [choice.generation for choice in self.choices]
        prompts = generations[:: self.body.n or 1]
        read, written = sum(g.prompt_tokens for g in prompts), sum(len(g.tokens) for g in generations)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(g.cached_tokens for g in prompts)},
        }
        return {"usage": usage, "timings": timings(self.first)}


def timings(generation: Generation) -> Json:
    """Return llama-server's `timings`. The first token comes from prefill, so the decode rate omits it."""
    read, written = generation.prompt_tokens - generation.cached_tokens, len(generation.tokens)
    prefill, decode = generation.prefill_seconds, generation.decode_seconds
    return {
        "cache_n": generation.cached_tokens,
        "prompt_n": read,
        "prompt_ms": 1e3 * prefill,
        "prompt_per_second": read / prefill if prefill > 0 else 0.0,
        "predicted_n": written,
        "predicted_ms": 1e3 * decode,
        "predicted_per_second": (written - 1) / decode if decode > 0 else 0.0,
        "draft_n": generation.request.drafted,
        "draft_n_accepted": generation.request.accepted,
    }
