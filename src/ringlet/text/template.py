"""Renders chat templates in the `sandbox.py` subprocess, which starts on first use and serves all models."""

import atexit
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ringlet.errors import InputError, ModelError, RingletError

# Most templates take milliseconds, but gpt-oss's looks through all later messages at each call.
MIN_SECONDS, BYTES_PER_SECOND, MAX_SECONDS = 3.0, 20_000, 30.0
MIN_OUTPUT_LIMIT, MAX_GROWTH = 1 << 20, 8  # the output's limit in characters: the first + the second * input

_REMEDY = "Use another file, or give a raw prompt (--raw, or generate())."
_FAILURES: dict[str, tuple[type[RingletError], str]] = {
    "broken": (ModelError, f"is broken at {{}}. {_REMEDY}"),
    "unsafe": (ModelError, f"is unsafe ({{}}). {_REMEDY}"),
    "refused": (InputError, "refuses these messages ({}). Change the messages."),
    "failed": (InputError, "failed on these messages ({}). Check their roles and fields."),
}


def render(source: str, variables: Mapping[str, object]) -> str:
    """Render the Jinja template `source`. `variables` must hold only JSON types."""
    size = len(pickle.dumps(variables))
    seconds = min(MIN_SECONDS + size // BYTES_PER_SECOND, MAX_SECONDS)
    job = pickle.dumps((source, variables, seconds, MIN_OUTPUT_LIMIT + MAX_GROWTH * size))
    outcome, text = _sandbox.run(job) or ("unsafe", f"it does not finish in {seconds:g} seconds")
    if outcome in _FAILURES:
        kind, message = _FAILURES[outcome]
        raise kind(f"The chat template {message.format(text)}")
    return text


class _Sandbox:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: bytes) -> tuple[str, str] | None:
        """Run one pickled job, and return (outcome, text), or None if the watchdog killed it."""
        with self._lock:
            line = b""
            try:
                process = self._running()
                assert process.stdin and process.stdout
                with suppress(BrokenPipeError):
                    process.stdin.write(job)
                    process.stdin.flush()
                line = process.stdout.readline()
            finally:
                if not line.endswith(b"\n"):  # after Ctrl-C too, or the next job would get this one's answer
                    self.stop()
        if not line.endswith(b"\n"):
            return None
        outcome, text = json.loads(line)
        return outcome, text

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("sandbox.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            assert self._process.stdout
            if not self._process.stdout.readline():
                raise RingletError(
                    f"{sys.executable} cannot run chat templates. Check that it can import jinja2."
                )
        return self._process


_sandbox = _Sandbox()
atexit.register(_sandbox.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_sandbox.reset)  # two processes must not share the pipes
