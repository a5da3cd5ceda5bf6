"""The `ringlet` command. Private."""

import atexit
import gc
import signal

FIRST_COLLECTION = 1_000_000  # objects; more than a start makes, with PyTorch's import


def main() -> None:
    # An exception in the middle of importing PyTorch can abort with a stack dump. So Ctrl-C simply ends the
    # process, until a command has done its imports and has something to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _postpone_collection()
    from ringlet.cli.app import run_app

    run_app()


def _postpone_collection() -> None:
    """Put off the first garbage collection, and skip the last. Collecting would take a tenth of a start."""
    usual = gc.get_threshold()
    gc.set_threshold(FIRST_COLLECTION)
    gc.callbacks.append(lambda phase, facts: gc.set_threshold(*usual))
    atexit.register(gc.freeze)
