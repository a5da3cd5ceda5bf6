"""Constrained decoding: computes each step's allowed-token mask. Implements the engine's `Grammar`.

Reasoning is free up to its budget. The grammar then constrains the whole answer, or starts at a tool call.
"""

import time
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringlet.errors import InputError
from ringlet.text.chat_params import ChatParams
from ringlet.text.grammar_builder import GrammarSpec
from ringlet.text.grammar_compiler import LIMITS, MAX_WAIT, GrammarCompiler, Host
from ringlet.text.grammar_tokenizer import GrammarTokenizer
from ringlet.text.grammar_worker import MaskResult
from ringlet.text.parsers import ReplyParser, ReplyStart

MAX_CHARACTERS = 1 << 20  # of GBNF

Phase = Literal["either", "thinking", "waiting", "constrained", "free"]


class Constraint:
    """What binds the replies to one prompt. Its grammar is compiled only when asked for."""

    def __init__(
        self, compiler: GrammarCompiler, parser: ReplyParser, params: ChatParams, start: ReplyStart
    ) -> None:
        if len(params.gbnf or "") > MAX_CHARACTERS:
            raise InputError(f"The grammar has over {MAX_CHARACTERS:,} characters. Shorten it.")
        self._compiler, self._parser, self._params, self._start = compiler, parser, params, start
        spec = GrammarSpec(
            parser, start, params.callable_tools, params.tool_required, params.parallel_tool_calls,
            params.schema, params.gbnf,
        )  # fmt: skip
        self._job = compiler.job(spec) if params.callable_tools or params.constrains_answer else None
        self._compiled: Future[Host | None] | None = None

    def compile(self) -> Future[Host | None]:
        """Return a future that ends once the grammar is compiled. Cancelling it stops the work."""
        if self._compiled is None or self._compiled.cancelled():
            self._compiled = self._compiler.compile(*self._job) if self._job else _nothing()
        return self._compiled

    def wait(self) -> Host | None:
        """Compile the grammar, or raise `InputError`."""
        future = self.compile()
        try:
            return future.result()
        finally:
            future.cancel()

    def new_matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self._parser, self._compiler.vocab, self._params, self._start, self.wait())


def _nothing() -> Future[Host | None]:
    (future := Future[Host | None]()).set_result(None)
    return future


class State(NamedTuple):
    phase: Phase
    tail: bytes = b""  # the end of this phase's text, where a tag may be incomplete
    tokens: int = 0  # tokens of reasoning so far


class GrammarMatcher:
    """Tracks one reply's grammar state. `failure` is set if the grammar failed, making the reply invalid."""

    def __init__(
        self,
        parser: ReplyParser,
        vocab: GrammarTokenizer,
        params: ChatParams,
        start: ReplyStart,
        grammar: Host | None,
    ) -> None:
        self.failure: InputError | None = None
        self.mask_seconds = 0.0
        self._parser, self._vocab, self._params, self._grammar = parser, vocab, params, grammar
        self._closing = vocab((parser.padding + parser.think_end).encode())
        call_start = vocab(parser.call_start.encode())
        self._call_start = call_start if len(call_start) == 1 else []
        self._connection: Connection | None = None  # opened late, so that a queued reply has no process
        self._unsent: tuple[list[int], bool] | None = None
        self._asked_at: float | None = None
        self._allowed: NDArray[np.bool_] | None = None
        self._state = State(start) if start == "thinking" or start == "either" else self._start_answer(b"")

    def ready(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        self._send()
        while self._connection and self._asked_at is not None:
            if self._connection.poll(max(deadline - time.monotonic(), 0)):
                self._receive(self._connection)
            elif time.monotonic() - self._asked_at > MAX_WAIT:
                self._fail(f"a token takes over {MAX_WAIT:g} seconds")
            else:
                return False
        return True

    def mask(self) -> NDArray[np.bool_] | None:
        self.ready(MAX_WAIT)
        (phase, _, count), params = self._state, self._params
        if phase == "constrained":
            return self._allowed
        if phase == "thinking" and params.reasoning_budget is not None and count >= params.reasoning_budget:
            return ~self._all_but([self._closing[(count - params.reasoning_budget) % len(self._closing)]])
        if phase == "thinking" and params.constrains_answer:
            return self._all_but(self._vocab.ends + self._call_start)
        return self._all_but(self._call_start) if params.tools and not params.callable_tools else None

    def accept(self, token: int) -> None:
        if self._state.phase == "constrained":
            self._unsent = [token], False
        else:
            self._state = self._next_state(self._state, self._vocab.text_of(token))
        self._send()

    def close(self) -> None:
        """End the reply's process."""
        if self._connection:
            self._connection.close()
        self._grammar, self._connection, self._state = None, None, State("free")

    def _send(self) -> None:
        if not self._grammar:
            return
        try:
            self._connection = self._connection or self._grammar.open()
        except OSError as error:  # no file descriptor is left
            return self._fail(str(error))
        if self._unsent:
            with suppress(OSError):  # The next read finds the connection's end.
                self._connection.send(self._unsent)
            self._unsent, self._asked_at = None, time.monotonic()

    def _receive(self, connection: Connection) -> None:
        self._asked_at = None
        try:
            result: MaskResult = connection.recv()
        except (EOFError, OSError):
            return self._fail(f"a token takes over {LIMITS.mask_seconds:g} seconds, or too much memory")
        if result.bits is None:  # What followed the tag is not the start of a call or an answer.
            self._state = self._constrain(b"") if self._params.constrains_answer else State("waiting")
            return self._send()
        bits = np.unpackbits(np.frombuffer(result.bits, np.uint8), bitorder="little")
        self._allowed, self.mask_seconds = bits[: len(self._vocab.tokens)].view(np.bool_), result.seconds
        if result.error or not self._allowed.any():
            self._fail(result.error or "no token fits")

    def _fail(self, cause: str) -> None:
        self.failure = InputError(f"The grammar failed ({cause}). Simplify it.")
        self.close()

    def _next_state(self, state: State, fresh: bytes) -> State:
        parser, text = self._parser, state.tail + fresh
        think_start, think_end = parser.think_start.encode(), parser.think_end.encode()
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
                if (begun := parser.begun_call(self._params.callable_tools, text)) is not None:
                    return self._constrain(begun)
                return State("waiting", text[-parser.max_opening :])
            case "waiting":
                opens = parser.opens_call(self._params.callable_tools, text.decode(errors="ignore"))
                if opens is None:
                    return State("waiting", text.lstrip())
                if opens:
                    return self._constrain(text.partition(parser.call_start.encode())[2])
        return State("free")

    def _start_answer(self, text: bytes) -> State:
        if self._params.constrains_answer:
            return self._constrain(text)
        return self._next_state(State("waiting"), text) if self._grammar else State("free")

    def _constrain(self, text: bytes) -> State:
        """Start the grammar on `text`, the rest of the token that closed a tag, if that fits."""
        self._unsent = self._vocab(text) if text else [], True
        return State("constrained")

    def _all_but(self, tokens: list[int]) -> NDArray[np.bool_]:
        allowed = np.ones(len(self._vocab.tokens), np.bool_)
        allowed[tokens] = False
        return allowed
