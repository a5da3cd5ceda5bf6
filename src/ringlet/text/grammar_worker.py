"""The processes that run llguidance, which a grammar can crash or keep busy without end.

A matcher cannot be serialized, so each process forks the next and hands down what it has built:

    process     receives                          answers
    root
    tokenizer   (metadata, controls, ends)
    grammar     `Limits`, `GrammarSpec`           its notes, or an `InputError`
    reply       (tokens, tentative), many times   a `MaskResult` for each

After that, each but the last forks for every connection that it is sent. A process ends when its connection
closes, or by the kernel's hand at a limit.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NamedTuple, TypeVar

import psutil
from llguidance import LLMatcher

from ringlet.errors import InputError
from ringlet.gguf import Metadata
from ringlet.text.grammar_builder import GrammarBuilder, first_line
from ringlet.text.tokenizer import Tokenizer

FORKS = sys.platform != "win32"  # Otherwise threads of the caller's process stand in, with no limits.

_STACK, _RECURSION = 64 << 20, 30_000  # enough for the deepest schema that is accepted
# Past this much CPU time a grammar yields its core to the model: to compile, and for all its masks' excess.
_SLOW_COMPILE, _SLOW_MASKS, _FAST_MASK = 0.05, 0.1, 0.01
_COMPILE_NICENESS, _MASK_NICENESS = 10, 15
_CHECK_SECONDS = 0.02  # of CPU time, between looks at whether slow work is still wanted

T = TypeVar("T")


class Limits(NamedTuple):
    compile_seconds: float = 10.0  # of CPU time
    mask_seconds: float = 5.0  # of CPU time, for one token
    memory: int = 1 << 30  # bytes beyond the tokenizer's; only Linux enforces it


class MaskResult(NamedTuple):
    bits: bytes | None  # a bit for each token, or None if tentative tokens did not fit and were left out
    error: str = ""
    seconds: float = 0.0


def serve_root(connection: Connection) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    sys.setrecursionlimit(_RECURSION)
    threading.stack_size(_STACK)
    _serve_forks(connection, _serve_tokenizer)


def _serve_tokenizer(connection: Connection) -> None:
    metadata, controls, ends = connection.recv()
    builder = GrammarBuilder(Tokenizer(Metadata(metadata)), controls, ends)
    _serve_forks(connection, partial(_serve_grammar, builder))


def _serve_grammar(builder: GrammarBuilder, connection: Connection) -> None:
    limits: Limits = connection.recv()
    _limit_memory(limits.memory)
    _set_timers(_SLOW_COMPILE, limits.compile_seconds)
    try:
        matcher, notes = _watched(lambda: builder.build(connection.recv()), connection, _COMPILE_NICENESS)
    except InputError as error:
        return connection.send(error)
    _set_timers(0, 0)
    connection.send(notes)
    _serve_forks(
        connection, lambda own: _watched(partial(serve_reply, matcher, limits, own), own, _MASK_NICENESS)
    )


def serve_reply(matcher: LLMatcher, limits: Limits | None, connection: Connection) -> None:
    excess = 0.0
    with suppress(EOFError, OSError), connection:
        while True:
            tokens, tentative = connection.recv()
            if limits:
                _set_timers(max(_SLOW_MASKS - excess, _CHECK_SECONDS), limits.mask_seconds)
            started = time.thread_time()
            if tentative and matcher.validate_tokens(tokens) < len(tokens):
                connection.send(MaskResult(None))
                continue
            matcher.consume_tokens(tokens)
            bits = matcher.compute_bitmask()
            seconds = time.thread_time() - started
            connection.send(MaskResult(bits, first_line(matcher), seconds))
            excess = max(excess + seconds - _FAST_MASK, 0)


def _watched(work: Callable[[], T], connection: Connection, niceness: int) -> T:
    """Run `work` in a thread. Once it is slow, lower its priority, and exit if the connection closes."""
    (closing := select.poll()).register(connection, select.POLLHUP)
    with ThreadPoolExecutor(
        1, initializer=signal.pthread_sigmask, initargs=(signal.SIG_BLOCK, [signal.SIGVTALRM])
    ) as pool:
        thread, lowered = pool.submit(threading.get_native_id).result(), os.nice(0) + niceness

        def check(number: int, frame: object) -> None:
            if closing.poll(0):
                os._exit(0)
            if sys.platform == "linux":  # There a thread has its own priority, so later forks keep theirs.
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread, lowered)

        signal.signal(signal.SIGVTALRM, check)
        return pool.submit(work).result()


def _serve_forks(connection: Connection, serve: Callable[[Connection], None]) -> None:
    with suppress(EOFError, OSError):
        while True:
            with Connection(recv_handle(connection)) as own:
                if not os.fork():
                    try:
                        connection.close()
                        serve(own)
                    finally:
                        os._exit(0)
    connection.close()
    with suppress(ChildProcessError):
        os.wait()  # With SIGCHLD ignored this outlasts every child, so none is left to init.


def _set_timers(slow: float, limit: float) -> None:
    """Set the CPU time after which work counts as slow, and that which ends this process. 0 means never."""
    signal.setitimer(signal.ITIMER_VIRTUAL, slow, _CHECK_SECONDS)
    signal.setitimer(signal.ITIMER_PROF, limit)


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":
        import resource

        total = psutil.Process().memory_info().data + _STACK + size
        with suppress(ValueError):  # a lower limit is already set
            resource.setrlimit(resource.RLIMIT_DATA, (total, total))
