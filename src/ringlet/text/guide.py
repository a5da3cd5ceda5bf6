"""Which tokens a reply may take next. It fits the engine's `Constraint`.

Thinking is free until its budget ends. The grammar then binds the whole answer, or waits for a call to open.
"""

from typing import Literal, NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ringlet.errors import InputError
from ringlet.text.grammars import Spelling, first_line
from ringlet.text.syntaxes import Start, Syntax
from ringlet.text.wishes import Wishes

Phase = Literal["either", "thinking", "waiting", "bound", "free"]


class State(NamedTuple):
    phase: Phase
    tail: bytes = b""  # the last of this phase's text, in which a tag may be forming
    tokens: int = 0  # of thinking, or that the matcher has taken


class Guide:
    """`failure` says that a grammar gave out, and that the reply must not pass for one that fits it."""

    def __init__(
        self, syntax: Syntax, spelling: Spelling, wishes: Wishes, start: Start, matcher: LLMatcher | None
    ) -> None:
        self.failure: InputError | None = None
        self._syntax, self._spelling, self._wishes, self._matcher = syntax, spelling, wishes, matcher
        self._closing = spelling((syntax.padding + syntax.end_think).encode())
        opener = spelling(syntax.opener.encode())
        self._opener = opener if len(opener) == 1 else []
        self._states = [State(start) if start == "thinking" or start == "either" else self._answering(b"")]

    def mask(self) -> NDArray[np.bool_] | None:
        (phase, _, count), wishes = self._states[-1], self._wishes
        if phase == "bound" and self._matcher:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8).astype(np.bool_)
            if not self._matcher.is_error() and allowed.any():
                return allowed
            if wishes.schema is not None or wishes.gbnf:  # a call goes on unguided
                self.failure = InputError(f"The grammar gave out ({first_line(self._matcher)}). Simplify it.")
            self._states[-1] = State("free")
        if phase == "thinking" and wishes.budget is not None and count >= wishes.budget:
            return ~self._all_but([self._closing[(count - wishes.budget) % len(self._closing)]])
        if phase == "thinking" and wishes.binds_answer:
            return self._all_but(self._spelling.ends + self._opener)
        return self._all_but(self._opener) if wishes.listed and not wishes.callable else None

    def accept(self, token: int) -> None:
        state = self._states[-1]
        if state.phase == "bound" and self._matcher:
            self._matcher.consume_token(token)
            self._states.append(state._replace(tokens=state.tokens + 1))
        else:
            self._states.append(self._after(state, self._spelling.text_of(token)))

    def roll_back(self, count: int) -> None:
        last = self._states[-1]
        del self._states[len(self._states) - count :]
        if last.phase == "bound" and self._matcher:
            self._matcher.rollback(
                last.tokens - (self._states[-1].tokens if self._states[-1].phase == "bound" else 0)
            )

    def _after(self, state: State, fresh: bytes) -> State:
        syntax, text = self._syntax, state.tail + fresh
        think, end_think, opener = syntax.think.encode(), syntax.end_think.encode(), syntax.opener.encode()
        match state.phase:
            case "either" if text.lstrip().startswith(think):
                return State("thinking", text.lstrip()[len(think) :])
            case "either":
                return (
                    State("either", text.lstrip())
                    if think.startswith(text.lstrip())
                    else self._answering(text)
                )
            case "thinking" if end_think in text:
                return self._answering(text.partition(end_think)[2])
            case "thinking":
                return State("thinking", text[-len(end_think) :], state.tokens + 1)
            case "waiting" if syntax.opens_anywhere:
                if opener in text:
                    return self._binding(text.partition(opener)[2]) or State("waiting")
                return State("waiting", text[-len(opener) :])
            case "waiting":
                opens = syntax.opens_call(self._wishes.callable, text.decode(errors="ignore"))
                if opens is None:
                    return State("waiting", text.lstrip())
                if opens and (bound := self._binding(text.partition(opener)[2])):
                    return bound
        return State("free")

    def _answering(self, text: bytes) -> State:
        if self._wishes.binds_answer:
            return self._binding(text) or State("bound")
        return self._after(State("waiting"), text) if self._matcher else State("free")

    def _binding(self, text: bytes) -> State | None:
        """`text` is the rest of the token that ended a tag, and is already written."""
        tokens = self._spelling(text) if text else []
        if self._matcher and tokens and self._matcher.validate_tokens(tokens) < len(tokens):
            return None
        if self._matcher and tokens:
            self._matcher.consume_tokens(tokens)
        return State("bound", tokens=len(tokens))

    def _all_but(self, tokens: list[int]) -> NDArray[np.bool_]:
        allowed = np.ones(len(self._spelling.tokens), np.bool_)
        allowed[tokens] = False
        return allowed
