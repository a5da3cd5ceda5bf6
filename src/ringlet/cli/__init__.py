"""The `ringlet` command. Private."""

import atexit
import gc
import signal
from types import FunctionType

FIRST_COLLECTION = 1_000_000  # objects; more than a start makes, with PyTorch's import
FRAME_SLOTS = 1 << 16  # Its chunk has twice as many.


def main() -> None:
    # An exception in the middle of importing PyTorch can abort with a stack dump. So Ctrl-C simply ends the
    # process, until a command has done its imports and has something to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _postpone_collection()
    # CPython keeps frames in chunks of 16 KiB, and maps and unmaps one for each call across a chunk's end.
    # Deep imports make thousands of such calls. One large frame gets a chunk with room for all the others.
    FunctionType(_run.__code__.replace(co_stacksize=FRAME_SLOTS), globals())()


def _run() -> None:
    from ringlet.cli.app import run_app

    run_app()


def _postpone_collection() -> None:
    """Put off the first garbage collection, and skip the last. Collecting would take a tenth of a start."""
    usual = gc.get_threshold()
    gc.set_threshold(FIRST_COLLECTION)
    gc.callbacks.append(lambda phase, facts: gc.set_threshold(*usual))
    atexit.register(gc.freeze)
