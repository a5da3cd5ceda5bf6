"""`Generation` tracks a reply in progress, and `Reply` is the finished result."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ringlet.engine import SamplingRequest
from ringlet.llm.options import GenerationParams
from ringlet.text import Block, IncrementalDetokenizer, Prompt

if TYPE_CHECKING:
    from ringlet.text.grammar_matcher import GrammarMatcher

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Reply:
    """A finished reply."""

    text: str
    """The answer, without control tokens and cut before any stop string."""
    tokens: list[int]
    """The sampled ids, including those of a stop string but not the end token."""
    finish_reason: FinishReason
    """Why the reply ended: "stop" (end token or stop string), "tool_calls" (stop after calls) or "length"."""
    reasoning: str = ""
    """The reasoning text that a chat model wrote before its answer."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The tool calls in OpenAI's form, with arguments as JSON text. A later message may carry them."""
    drafted: int = field(default=0, compare=False)
    """The number of draft tokens that speculative decoding proposed."""
    accepted: int = field(default=0, compare=False)
    """The number of draft tokens that were accepted."""


class GenerationTask(NamedTuple):
    """The inputs of one generation."""

    prompt: Prompt
    params: GenerationParams
    logprobs: bool = False
    prompt_logprobs: bool = False


@dataclass(eq=False)
class Generation:
    request: SamplingRequest
    text: IncrementalDetokenizer
    max_tokens: int | None
    matcher: "GrammarMatcher | None" = None
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None  # an error that ended only this reply
    thinking_tokens: int = 0
    aborted: bool = False
    prefill_seconds: float = 0.0  # up to the first token
    decode_seconds: float = 0.0  # from the first token to the last

    @property
    def blocks(self) -> list[Block]:
        return self.text.writer.blocks

    @property
    def pieces(self) -> list[str]:
        """The answer's text fragments so far, without reasoning or tool calls."""
        return self.text.writer.answer

    @property
    def prompt_tokens(self) -> int:
        return self.request.prompt_length

    @property
    def cached_tokens(self) -> int:
        return self.request.num_cached_tokens or 0

    @property
    def processed_tokens(self) -> int:
        """The prompt tokens that steps have taken so far, including those from the prefix cache."""
        if self.tokens or self.request.finish_reason == "stop":  # A reply may stop before its first token.
            return self.prompt_tokens
        return min(self.request.num_computed_tokens, self.prompt_tokens)

    def update(self, seconds: float) -> None:
        """Detokenize the tokens that the last engine step added, and add its `seconds` to the timings."""
        fresh = self.request.tokens[len(self.tokens) : self.max_tokens]
        if not self.tokens:
            self.prefill_seconds += 0 if self.request.num_cached_tokens is None else seconds  # 0 while queued
        elif fresh or not self.request.finish_reason:
            self.decode_seconds += seconds
        try:
            self._add_tokens(fresh)
        except Exception as error:
            self.error, self.finish_reason = error, "length"

    def _add_tokens(self, fresh: list[int]) -> None:
        if self.matcher and self.matcher.failure:
            raise self.matcher.failure
        for token in fresh:
            self.tokens.append(token)
            self.text.add(token)
            self.thinking_tokens += bool(self.blocks) and self.blocks[-1].kind == "thinking"
            if self.text.stopped:
                break
        if self.text.stopped or self.request.finish_reason:
            self.text.finish()
            self._finish(self.text.stopped or self.request.finish_reason == "stop")

    def reply(self) -> Reply:
        assert self.finish_reason is not None
        if self.error:
            raise self.error
        thoughts = "".join(block.text for block in self.blocks if block.kind == "thinking")
        calls = [as_tool_call(block, block.text) for block in self.blocks if block.kind == "call"]
        drafts = self.request.drafted, self.request.accepted
        return Reply("".join(self.pieces), self.tokens, self.finish_reason, thoughts, calls, *drafts)

    def _finish(self, stopped: bool) -> None:
        calls = any(block.kind == "call" for block in self.blocks)
        self.finish_reason = "length" if not stopped else "tool_calls" if calls else "stop"


def as_tool_call(block: Block, arguments: str) -> dict[str, Any]:
    function = {"name": block.name, "arguments": arguments}
    return {"id": f"call_{block.id}", "type": "function", "function": function}
