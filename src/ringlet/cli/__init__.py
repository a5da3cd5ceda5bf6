"""The `ringlet` command. Private."""

import signal


def main() -> None:
    # An exception in the middle of importing PyTorch can abort with a stack dump. So Ctrl-C simply ends the
    # process, until a command has done its imports and has something to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from ringlet.cli.app import run_app

    run_app()
