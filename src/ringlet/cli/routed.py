"""The entry point of a model's process under the router: `ringlet serve`, until its stdin closes."""

import os
import signal
import threading

from ringlet.cli.app import run_app
from ringlet.server.router.process import MEMORY_ERROR_STATUS


def _end_with_router() -> None:
    os.read(0, 1)  # The router writes nothing, so this returns when it is gone, even if it was killed.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_router, daemon=True).start()
    run_app(memory_error_status=MEMORY_ERROR_STATUS)
