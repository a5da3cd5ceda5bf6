"""Runs `ringlet` in a pseudo-terminal, whose screen pyte emulates. Its model says what a file tells it to."""

import fcntl
import os
import pty
import select
import subprocess
import sys
import termios
import time
import tty
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyte

ROWS, COLUMNS = 16, 100
STALL = "<stall>"  # A reply that ends with this never ends.
PATIENCE = 120  # seconds, after which a hang is a failure
_EDITOR_STARTS, _EDITOR_ENDS = b"\x1b[?2004h", b"\x1b[?2004l"  # These switch bracketed paste.


class Terminal:
    def __init__(self, keyboard, process, folder):
        self.process, self.folder, self.output, self._keyboard = process, folder, b"", keyboard
        self.screen = pyte.HistoryScreen(COLUMNS, ROWS, history=10_000)
        self.screen.write_process_input = self.type
        self._stream = pyte.ByteStream(self.screen)

    def type(self, keys):
        os.write(self._keyboard, keys.encode(errors="surrogateescape"))

    def will_say(self, text):
        (self.folder / "reply").write_bytes(text.encode())

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._keyboard)[tty.LFLAG] & termios.ECHO)

    @property
    def prompt(self):
        """The text of the last prompt that reached the model, without its control tokens."""
        return (self.folder / "prompt").read_text()

    @property
    def text(self):
        """The scrollback and the screen."""
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(ROWS))]
        return "\n".join("".join(row[x].data for x in range(COLUMNS)).rstrip() for row in rows).rstrip()

    def wait(self, condition):
        while not condition():
            assert select.select([self._keyboard], [], [], PATIENCE)[0], self.text
            self.output += (data := os.read(self._keyboard, 1 << 16))
            self._stream.feed(data)

    def wait_for_prompt(self):
        self.wait(
            lambda: (
                self.output.rfind(_EDITOR_STARTS) > self.output.rfind(_EDITOR_ENDS)
                and self.text.endswith("\n>")
            )
        )

    def enter(self, keys, end="\r"):
        """Type a line, and return all that is shown from it up to the next prompt."""
        start, self.output = len(self.text) - 1, b""
        self.type(keys + end)
        self.wait(lambda: _EDITOR_ENDS in self.output)
        self.wait_for_prompt()
        return self.text[start:].removesuffix(">").strip()


@contextmanager
def in_terminal(folder, *arguments):
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (ROWS, COLUMNS))
    command = [sys.executable, "-m", __name__, folder, *arguments]
    variables = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
    variables |= {"TERM": "xterm", "XDG_STATE_HOME": str(folder), "OMP_NUM_THREADS": "1"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    with subprocess.Popen(
        [*map(str, command)], env=variables, cwd=Path(__file__).parents[2], start_new_session=True, **streams
    ) as process:
        os.close(terminal)
        try:
            yield Terminal(keyboard, process, folder)
        finally:
            process.kill()
            os.close(keyboard)


def _main(folder):
    import pytest

    from ringlet.cli import main
    from ringlet.llm.driver import Driver
    from tests.support.puppet import make_it_say

    def generating(driver, prompts, params):
        (folder / "prompt").write_bytes(bytes(token for token in prompts[0].ids if token < 256))
        make_it_say(patch, reply := (folder / "reply").read_bytes().removesuffix(STALL.encode()))
        stalls = len(reply) < (folder / "reply").stat().st_size
        patch.setattr(Driver, "advance", partial(advance_until, driver, len(reply)) if stalls else advance)
        return original(driver, prompts, params)

    def advance_until(driver, tokens):
        advance(driver) if len(driver._running[-1].tokens) < tokens else time.sleep(0.01)

    fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # Ctrl-C then raises SIGINT, as in a shell.
    patch, original, advance = pytest.MonkeyPatch(), Driver.generating, Driver.advance
    patch.setattr(Driver, "generating", generating)
    main()


if __name__ == "__main__":
    _main(Path(sys.argv.pop(1)))
