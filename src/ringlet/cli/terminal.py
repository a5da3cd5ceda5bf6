"""Reads a piped prompt from stdin, streams a reply to stdout, and prints errors to stderr."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from ringlet.cli.text_input import clean_text
from ringlet.progress import note

# Unicode has a picture for each C0 control and for DEL, but none for the C1 controls.
_HARMLESS = {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"} | {0x7F: 0x2421}
_HARMLESS |= dict.fromkeys(range(0x80, 0xA0), 0xFFFD)


def stdin_is_tty() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def piped_text() -> str:
    if sys.stdin is None or stdin_is_tty():
        return ""
    # A parent process may have left the pipe open by accident, and that would look like a hang.
    reminder = threading.Timer(3, note, ["Waiting for stdin to end. If nothing is piped in, add </dev/null."])
    reminder.start()
    try:
        data = sys.stdin.buffer.read()
    finally:
        reminder.cancel()
    return clean_text(data, "The piped text")


@contextmanager
def without_echo() -> Iterator[None]:
    """Hide keys until something reads them. Their echo would move the cursor under a redrawn reply."""
    if sys.platform == "win32":  # Its console echoes only while it is read.
        yield
        return
    import termios
    import tty

    before, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[tty.LFLAG] &= ~termios.ECHO
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have gone.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def harmless(text: str) -> str:
    """Make control characters visible, so that they cannot move the cursor or fill the clipboard."""
    return text.replace("\r", "").translate(_HARMLESS)


def print_stream(pieces: Iterable[str]) -> None:
    """Print text as it arrives, and end the last line even when interrupted."""
    last = "\n"
    try:
        for last in pieces:
            print(last, end="", flush=True)
    except KeyboardInterrupt:
        last = "^C"  # as the terminal echoed it
        raise
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def print_error(message: str) -> None:
    print("error:", *message.splitlines(), file=sys.stderr)
