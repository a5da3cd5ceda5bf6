"""Constrained decoding: computes each step's allowed-token mask. Implements the engine's `Constraint`.

Reasoning is free up to its budget. The grammar then constrains the whole answer, or starts at a tool call.
"""

from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ringlet.errors import InputError
from ringlet.text.chat_params import ChatParams
from ringlet.text.grammar_compiler import GrammarTokenizer, first_line
from ringlet.text.parsers import ReplyParser, ReplyStart

Phase = Literal["either", "thinking", "waiting", "constrained", "free"]


class State(NamedTuple):
    phase: Phase
    tail: bytes = b""  # the end of this phase's text, where a tag may be incomplete
    tokens: int = 0  # tokens of reasoning so far, or tokens that llguidance has consumed


class GrammarMatcher:
    """Tracks one reply's grammar state. `failure` is set if the grammar failed, making the reply invalid."""

    def __init__(
        self,
        parser: ReplyParser,
        vocab: GrammarTokenizer,
        params: ChatParams,
        start: ReplyStart,
        matcher: LLMatcher | None,
    ) -> None:
        self.failure: InputError | None = None
        self._parser, self._vocab, self._params, self._matcher = parser, vocab, params, matcher
        self._closing = vocab((parser.padding + parser.think_end).encode())
        call_start = vocab(parser.call_start.encode())
        self._call_start = call_start if len(call_start) == 1 else []
        self._states = [State(start) if start == "thinking" or start == "either" else self._start_answer(b"")]

    def mask(self) -> NDArray[np.bool_] | None:
        (phase, _, count), params = self._states[-1], self._params
        if phase == "constrained" and self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(np.bool_)
            if not self._matcher.is_error() and allowed.any():
                return allowed
            if params.schema is not None or params.gbnf:  # a tool call just continues unconstrained
                self.failure = InputError(f"The grammar failed ({first_line(self._matcher)}). Simplify it.")
            self._states[-1] = State("free")
        if phase == "thinking" and params.reasoning_budget is not None and count >= params.reasoning_budget:
            return ~self._all_but([self._closing[(count - params.reasoning_budget) % len(self._closing)]])
        if phase == "thinking" and params.constrains_answer:
            return self._all_but(self._vocab.ends + self._call_start)
        return self._all_but(self._call_start) if params.tools and not params.callable_tools else None

    def accept(self, token: int) -> None:
        state = self._states[-1]
        if state.phase == "constrained" and self._matcher:
            self._matcher.consume_token(token)
            self._states.append(state._replace(tokens=state.tokens + 1))
        else:
            self._states.append(self._next_state(state, self._vocab.text_of(token)))

    def roll_back(self, count: int) -> None:
        last = self._states[-1]
        del self._states[len(self._states) - count :]
        if last.phase == "constrained" and self._matcher:
            kept = self._states[-1].tokens if self._states[-1].phase == "constrained" else 0
            self._matcher.rollback(last.tokens - kept)

    def _next_state(self, state: State, fresh: bytes) -> State:
        parser, text = self._parser, state.tail + fresh
        think_start, think_end = parser.think_start.encode(), parser.think_end.encode()
        call_start = parser.call_start.encode()
        match state.phase:
            case "either" if text.lstrip().startswith(think_start):
                return State("thinking", text.lstrip()[len(think_start) :])
            case "either" if think_start.startswith(text.lstrip()):
                return State("either", text.lstrip())
            case "either":
                return self._start_answer(text)
            case "thinking" if think_end in text:
                return self._start_answer(text.partition(think_end)[2])
            case "thinking":
                return State("thinking", text[-len(think_end) :], state.tokens + 1)
            case "waiting" if parser.calls_anywhere:
                if call_start in text:
                    return self._constrain(text.partition(call_start)[2]) or State("waiting")
                return State("waiting", text[-len(call_start) :])
            case "waiting":
                opens = parser.opens_call(self._params.callable_tools, text.decode(errors="ignore"))
                if opens is None:
                    return State("waiting", text.lstrip())
                if opens and (bound := self._constrain(text.partition(call_start)[2])):
                    return bound
        return State("free")

    def _start_answer(self, text: bytes) -> State:
        if self._params.constrains_answer:
            return self._constrain(text) or State("constrained")
        return self._next_state(State("waiting"), text) if self._matcher else State("free")

    def _constrain(self, text: bytes) -> State | None:
        """Feed the grammar `text`, the rest of the token that closed a tag. Return None on a mismatch."""
        tokens = self._vocab(text) if text else []
        if self._matcher and tokens and self._matcher.validate_tokens(tokens) < len(tokens):
            return None
        if self._matcher and tokens:
            self._matcher.consume_tokens(tokens)
        return State("constrained", tokens=len(tokens))

    def _all_but(self, tokens: list[int]) -> NDArray[np.bool_]:
        allowed = np.ones(len(self._vocab.tokens), np.bool_)
        allowed[tokens] = False
        return allowed
