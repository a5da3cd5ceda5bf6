"""`ModelProcess`: one model's server, on a private loopback port."""

import asyncio
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

from ringlet.server.errors import log

MEMORY_ERROR_STATUS = 75  # the exit status of a model that found too little memory
STOP_SECONDS = 10

_READY = re.compile(r"Serving .* at http://127\.0\.0\.1:([0-9]+)")


class ModelProcess:
    """The process gets a random key, so only the router can call it. It ends when its stdin closes."""

    def __init__(
        self, name: str, process: asyncio.subprocess.Process, key: str, on_change: Callable[[], None]
    ) -> None:
        self.name, self.key, self._process = name, key, process
        self.port: int | None = None  # set once the model is loaded
        self.status: int | None = None  # set once the process has ended
        self.last_error = ""
        self._watcher = asyncio.create_task(self._watch(on_change))

    @classmethod
    async def start(cls, name: str, command: Sequence[str], on_change: Callable[[], None]) -> Self:
        key = secrets.token_hex(16)
        variables = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
        process = await asyncio.create_subprocess_exec(
            *command,
            *(f"--alias={name}", "--host=127.0.0.1", "--port=0", "--no-ui"),
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables | {"RINGLET_API_KEY": key},
            # Ctrl-C reaches only the router, which lets running replies finish. A new session would do that
            # too, but Linux would schedule it apart, whatever the router's `nice`.
            process_group=0,
        )
        return cls(name, process, key, on_change)

    @property
    def pid(self) -> int:
        return self._process.pid

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            self._process.terminate()
        await asyncio.wait([self._watcher], timeout=STOP_SECONDS)
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._watcher

    async def _watch(self, on_change: Callable[[], None]) -> None:
        """Poll for the exit, since asyncio's `wait` also waits for every heir of the pipes."""
        reader = asyncio.create_task(self._relay_log(on_change))
        while self._process.returncode is None:
            await asyncio.sleep(0.05)
        if sys.platform != "win32":
            with suppress(OSError):  # A killed server leaves its grammar processes and ranks behind.
                os.killpg(self.pid, signal.SIGKILL)
        await asyncio.wait([reader], timeout=1)
        assert self._process.stdin
        self._process.stdin.close()
        self.status = self._process.returncode
        on_change()

    async def _relay_log(self, on_change: Callable[[], None]) -> None:
        stream = self._process.stderr
        assert stream
        while not stream.at_eof():
            with suppress(ValueError):  # a line of over 64 KiB
                line = (await stream.readline()).decode(errors="replace").rstrip()
                if self.port is None and (ready := _READY.search(line)):
                    self.port = int(ready[1])
                    on_change()
                elif line:
                    log.info("[%s] %s", self.name, line)
                    if line.lower().startswith("error: "):
                        self.last_error = line[len("error: ") :]
