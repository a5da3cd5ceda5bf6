"""The standard streams: a prompt piped in, a reply written out, and complaints."""

import sys
import threading
from collections.abc import Iterable

from ringlet.errors import InputError
from ringlet.progress import note


def has_keyboard() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def piped_text() -> str:
    """All of stdin, with no byte order mark, carriage returns in line ends, or final line end."""
    if sys.stdin is None or has_keyboard():
        return ""
    # A parent process may have left the pipe open by accident, and that would look like a hang.
    reminder = threading.Timer(3, note, ["Waiting for stdin to end. If nothing is piped in, add </dev/null."])
    reminder.start()
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The piped text is not UTF-8 (byte {error.start}). Convert it to UTF-8.") from None
    finally:
        reminder.cancel()
    return text.replace("\r\n", "\n").removesuffix("\n")


def write_as_it_comes(pieces: Iterable[str]) -> None:
    """Ends the last line even when interrupted, so that what follows starts on its own."""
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


def complain(message: str) -> None:
    print("error:", *message.splitlines(), file=sys.stderr)
