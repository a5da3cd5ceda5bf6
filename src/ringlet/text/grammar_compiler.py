"""Compiles grammars in the processes of `grammar_worker.py`, and caches them."""

import hashlib
import io
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Protocol

from llguidance import LLMatcher

from ringlet.errors import InputError
from ringlet.progress import note
from ringlet.text.grammar_builder import GrammarBuilder, GrammarSpec
from ringlet.text.grammar_tokenizer import GrammarTokenizer
from ringlet.text.grammar_worker import FORKS, Limits, serve_reply
from ringlet.text.tokenizer import Tokenizer

LIMITS = Limits()
MAX_CACHED, MAX_COMPILING = 16, 8
MAX_WAIT = 120.0  # seconds on the clock, for a compilation with its turn in the queue, or for a mask

_POLL_SECONDS = 0.05
_ROOT = "import ringlet.text.grammar_worker as w; w.serve_root(w.Connection(0))"


class Host(Protocol):
    """Something built, such as a compiled grammar, that serves each of its users apart."""

    @property
    def alive(self) -> bool: ...

    def open(self) -> Connection:
        """Connect to a new copy, without waiting for it. A dead host gives a closed connection."""


class GrammarCompiler:
    """Thread-safe. The control tokens in `controls` match as text, and `ends` are further end tokens."""

    def __init__(self, tokenizer: Tokenizer, controls: Collection[str], ends: Collection[int] = ()) -> None:
        self.vocab = GrammarTokenizer(tokenizer, controls, ends)
        self._tokenizer, self._controls, self._ends = tokenizer, controls, ends
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._turns = threading.Semaphore(MAX_COMPILING)
        self._host: Host | None = None
        self._cache = OrderedDict[bytes, Host]()  # An agent sends the same tools on every turn.
        self._waiters: dict[bytes, list[Future[Host | None]]] = {}

    @staticmethod
    def job(spec: GrammarSpec) -> tuple[bytes, bytes]:
        """Return a cache key and the pickled `spec`."""
        pickler = pickle.Pickler(pickled := io.BytesIO())
        pickler.fast = True  # With no memo, equal values pickle alike.
        try:
            pickler.dump(spec)
            return hashlib.sha256(pickled.getvalue()).digest(), pickled.getvalue()
        except (RecursionError, pickle.PicklingError, TypeError, ValueError, AttributeError):
            raise InputError("The schema is nested too deeply, or is not JSON. Simplify it.") from None

    def compile(self, key: bytes, spec: bytes) -> Future[Host | None]:
        """Start on a `job`, or join its compilation. That is stopped once all its futures are cancelled."""
        future = Future[Host | None]()
        with self._lock:
            if (cached := self._cache.get(key)) and cached.alive:
                self._cache.move_to_end(key)
                future.set_result(cached)
            elif key in self._waiters:
                self._waiters[key].append(future)
            else:
                self._waiters[key] = [future]
                threading.Thread(target=self._run, args=(key, spec), name="grammar", daemon=True).start()
        return future

    def _run(self, key: bytes, spec: bytes) -> None:
        try:
            outcome: Host | Exception = self._compile(key, spec) if FORKS else self._compile_here(spec)
        except _AbandonedError:
            return
        except Exception as error:
            outcome = error
        with self._lock:
            waiters = self._waiters.pop(key)
            if not isinstance(outcome, Exception):
                self._cache[key] = outcome
                if len(self._cache) > MAX_CACHED:
                    self._cache.popitem(last=False)
        for future in waiters:
            with suppress(InvalidStateError):  # cancelled
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(
                    outcome
                )

    def _compile(self, key: bytes, spec: bytes) -> Host:
        deadline = time.monotonic() + MAX_WAIT
        while not self._turns.acquire(timeout=_POLL_SECONDS):
            self._check(key, deadline)
        connection = None
        try:
            connection = self._tokenizer_host().open()
            connection.send(LIMITS)
            connection.send_bytes(spec)
            while not connection.poll(_POLL_SECONDS):
                self._check(key, deadline)
            if isinstance(notes := connection.recv(), InputError):
                raise notes
            host, connection = _Process(connection), None
        except (EOFError, OSError):
            raise InputError(
                f"The grammar or schema cannot be compiled in {LIMITS.compile_seconds:g} seconds "
                f"and {LIMITS.memory >> 20:,} MiB. Simplify it."
            ) from None
        finally:
            self._turns.release()
            if connection:
                connection.close()
        for text in notes:
            note(text)
        return host

    def _check(self, key: bytes, deadline: float) -> None:
        with self._lock:
            self._waiters[key] = [future for future in self._waiters[key] if not future.cancelled()]
            if not self._waiters[key]:
                del self._waiters[key]
                raise _AbandonedError
        if time.monotonic() > deadline:
            raise InputError(
                f"The grammar was not compiled in {MAX_WAIT:g} seconds. Simplify it, or try later."
            )

    def _tokenizer_host(self) -> Host:
        with self._starting:
            if not (self._host and self._host.alive):
                connection = _root.open()
                connection.send((dict(self._tokenizer.metadata), self._controls, self._ends))
                self._host = _Process(connection)
            return self._host

    def _compile_here(self, spec: bytes) -> Host:
        matcher, notes = self._builder.build(pickle.loads(spec))
        for text in notes:
            note(text)
        return _Threads(matcher)

    @cached_property
    def _builder(self) -> GrammarBuilder:
        return GrammarBuilder(self._tokenizer, self._controls, self._ends)


class _AbandonedError(Exception):
    """Ends a compilation that nobody waits for."""


class _Process:
    """A process that forks for each connection. It ends when this object is dropped."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def alive(self) -> bool:
        return not self._connection.poll()  # It writes nothing more, so only its end can be read.

    def open(self) -> Connection:
        ours, theirs = Pipe()
        with theirs, suppress(OSError):
            send_handle(self._connection, theirs.fileno(), None)
        return ours


class _Threads:
    """A compiled grammar in this process, for a system that cannot fork."""

    alive = True

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def open(self) -> Connection:
        ours, theirs = Pipe()
        threading.Thread(
            target=serve_reply, args=(self._matcher.deep_copy(), None, theirs), daemon=True
        ).start()
        return ours


class _Root:
    """The process that has imported llguidance. It starts on first use and serves all models."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._host: Host | None = None

    def open(self) -> Connection:
        with self._lock:
            if not (self._host and self._host.alive):
                ours, theirs = Pipe()
                # A process that forks must have no threads.
                single = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-c", _ROOT],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=os.environ | single | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                        process_group=0,  # A terminal's Ctrl-C is meant for the parent.
                    )
                self._host = _Process(ours)
            return self._host.open()


_root = _Root()
if FORKS:
    os.register_at_fork(after_in_child=_root.reset)
