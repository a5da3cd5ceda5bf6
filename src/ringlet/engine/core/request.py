"""The kinds of request. Each names the rows of logits that it needs, and one scheduler serves all."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from random import Random
from typing import Literal

import numpy as np

from ringlet.backends.base import Buffer, BufferOps, SamplingMetadata, ScheduledSeq, pending_token
from ringlet.engine.core.grammar import Grammar
from ringlet.engine.core.logprobs import Logprob, queue_logprobs
from ringlet.engine.core.params import LogitsParams, PoolingParams, SamplingParams
from ringlet.engine.kv_cache.sequence import SequenceState
from ringlet.media.tiles import Tile
from ringlet.models import Pooling

FinishReason = Literal["stop", "length", "cancelled"]
HostSampler = Callable[[np.ndarray, Sequence[int], Random], int]  # from logits and the history to a token


class Request(SequenceState, ABC):
    may_be_chunked = True

    def __init__(self, prompt: Sequence[int], boundaries: Sequence[int] | None) -> None:
        super().__init__(prompt, boundaries)
        self.prompt_length = len(prompt)
        self.finish_reason: FinishReason | None = None
        self.num_cached_tokens: int | None = None  # tokens from the prefix cache; None until admitted
        self.grammar: Grammar | None = None
        self.held_logits: Buffer | None = None  # `[1, vocabulary]`, kept while the grammar's mask is late
        self.bias: Buffer | None = None  # `logit_bias` as `[vocabulary]`, on the device while running
        self.embeddings: dict[Tile, np.ndarray] = {}  # those of the tiles that the next chunk needs

    @property
    @abstractmethod
    def wants_more(self) -> bool:
        """Whether the request needs steps beyond those already scheduled."""

    @property
    @abstractmethod
    def wanted_positions(self) -> range:
        """The prompt's positions whose logits are still wanted. After a preemption none comes twice."""

    def read_logits(self, backend: BufferOps, logits: Buffer) -> None:
        """Take the logits of the first `len(logits)` wanted positions, if this kind of request has any."""
        raise NotImplementedError

    def wanted_rows(self, first_row: int, seq: ScheduledSeq) -> range:
        """Return the rows of the wanted positions in a step, whose chunk `seq` starts at `first_row`."""
        wanted, start = self.wanted_positions, seq.num_computed_tokens
        return range(first_row + wanted.start - start, first_row + min(wanted.stop - start, len(seq.tokens)))

    def schedule(self, count: int) -> ScheduledSeq:
        """Take the next `count` tokens into a step."""
        start = self.num_computed_tokens
        self.num_computed_tokens += count
        return self.as_scheduled(self._span(start, start + count), start)

    def as_scheduled(self, tokens: Sequence[int], start: int) -> ScheduledSeq:
        """Describe these tokens from position `start` on, and hand over the embeddings of their pictures."""
        seq = ScheduledSeq(
            tokens, start, tuple(self.pages), self.slot, self.slot, lora_scales=self.lora_scales
        )
        if not (media := self.media):
            return seq
        stop, pictures = start + len(tokens), []
        for tile in media.within(start, stop):
            rows = self.embeddings.pop(tile) if tile.stop <= stop else self.embeddings[tile]
            first = max(tile.start, start)
            pictures.append((first - start, rows[first - tile.start : stop - tile.start]))
        coordinates, key_ranges = media.coordinates(start, stop), media.key_ranges(start, stop)
        return seq._replace(coordinates=coordinates, key_ranges=key_ranges, pictures=pictures)

    def _span(self, start: int, stop: int) -> list[int]:
        return self.token_ids[start:stop] + [pending_token(self.slot)] * (stop > len(self.token_ids))


class LogitsRequest(Request):
    """A request for a prompt's logits. It bypasses the prefix cache, which keeps no logits."""

    def __init__(self, prompt: Sequence[int], params: LogitsParams, vocabulary: int) -> None:
        super().__init__(prompt, boundaries=None)
        self.params, self._next = params, params.first
        self.logits = np.empty((0 if params.consume else len(prompt) - params.first, vocabulary), np.float32)

    @property
    def wants_more(self) -> bool:
        return self.num_computed_tokens < self.prompt_length

    @property
    def wanted_positions(self) -> range:
        return range(self._next, self.prompt_length)

    def read_logits(self, backend: BufferOps, logits: Buffer) -> None:
        rows = backend.download(logits)()
        if self.params.consume:
            self.params.consume(rows)
        else:
            self.logits[self._next - self.params.first :][: len(rows)] = rows
        self._next += len(logits)
        if not self.wanted_positions:
            self.finish_reason = "length"


class PoolingRequest(Request):
    """A request for the mean of some hidden states, which the model's head then turns into `output`."""

    def __init__(
        self, prompt: Sequence[int], params: PoolingParams, pooling: Pooling, *, causal: bool
    ) -> None:
        super().__init__(prompt, boundaries=None)
        self.params, self.may_be_chunked = params, causal
        self._pooled = self._wanted = pooling.positions(len(prompt))
        self.mean = self.output = np.zeros((), np.float32)

    @property
    def wants_more(self) -> bool:
        return self.num_computed_tokens < self.prompt_length

    @property
    def wanted_positions(self) -> range:
        return self._wanted

    def schedule(self, count: int) -> ScheduledSeq:
        return super().schedule(count)._replace(second_segment=self.params.second_segment)

    def read_hidden_states(self, rows: np.ndarray) -> None:
        """Take the hidden states of the first `len(rows)` wanted positions."""
        self.mean = self.mean + rows.sum(0) / len(self._pooled)
        self._wanted = self._wanted[len(rows) :]


class SamplingRequest(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        max_tokens: int,
        end_tokens: Collection[int],
        boundaries: Sequence[int] | None = None,
    ) -> None:
        super().__init__(prompt, boundaries)
        self.params, self.max_tokens, self.end_tokens = params, max_tokens, end_tokens
        self.finish_reason = None if max_tokens else "length"
        self.tokens: list[int] = []  # the reply, without the end token
        self.logprobs: list[Logprob] | None = None  # if wanted, for `tokens` and the end token
        self.prompt_logprobs: list[Logprob] | None = None  # if wanted, for the prompt from its second token
        self.drafted = self.accepted = 0  # draft tokens of speculative decoding
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.host_sampler: HostSampler | None = None  # If it is set, the device does not sample.

    @property
    def reads_last_token(self) -> bool:
        """Whether the host must know the last token before the next is sampled."""
        return bool(self.grammar or self.host_sampler)

    def random(self, length: int) -> Random:
        """Return the random numbers for the token after `length` others. They depend on nothing else."""
        return Random(f"{self.seed} {length}")

    @property
    def wants_more(self) -> bool:
        return len(self.tokens) + self.num_pending_tokens < self.max_tokens

    @property
    def wanted_positions(self) -> range:
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    def read_logits(self, backend: BufferOps, logits: Buffer) -> None:
        assert self.prompt_logprobs is not None
        following = np.array(self.token_ids[len(self.prompt_logprobs) + 1 :][: len(logits)], np.int32)
        self.prompt_logprobs += queue_logprobs(backend, logits, backend.constant(following))()

    def schedule_drafts(self, drafts: Sequence[int]) -> ScheduledSeq:
        """Take the last token and these drafts into a step. None of them counts as computed yet."""
        self.drafted += len(drafts)
        return self.as_scheduled([self.token_ids[-1], *drafts], self.num_computed_tokens)

    def schedule_sample(self) -> SamplingMetadata:
        metadata = self.sampling_metadata((), self.slot)
        self.num_pending_tokens += 1
        return metadata

    def sampling_metadata(self, drafts: Sequence[int], slot: int) -> SamplingMetadata:
        """Describe the sample that follows `drafts`. Its random number depends only on seed and position."""
        s, length = self.params, self.length + len(drafts)
        first = 0 if s.repeat_last_n < 0 else max(length - s.repeat_last_n, 0)
        history = [*self._span(first, self.length), *drafts][first - length :] if s.penalizes else []
        uniform = self.random(length).random()
        return SamplingMetadata(
            slot, history, uniform, s.temperature, max(s.top_k, 0), s.top_p, s.min_p,
            s.repeat_penalty, s.presence_penalty, s.frequency_penalty,
        )  # fmt: skip

    def accept(self, token: int, logprob: Logprob | None = None) -> None:
        """Append a pending token, now that the host has read it."""
        self.num_pending_tokens -= 1
        if logprob and self.logprobs is not None:
            self.logprobs.append(logprob)
        if token in self.end_tokens:
            self.finish_reason, self.end_token = "stop", [token]
            return
        self.token_ids.append(token)
        self.tokens.append(token)
        if len(self.tokens) == self.max_tokens:
            self.finish_reason = "length"
        elif self.grammar:
            self.grammar.accept(token)
