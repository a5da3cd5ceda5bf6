"""Times from the start of a process, through each side's command line."""

import select
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.compare.ours import Setup
from benchmarks.compare.results import Outcome
from benchmarks.compare.suites import Kind
from ringlet.bench.peer import Peer

PROMPT, TOKENS = "The capital of France is", "16"
RINGLET = sys.executable, "-m", "ringlet"
Environment = Mapping[str, str] | None
Process = subprocess.Popen[bytes]
Wait = Callable[[Process, float], bool]  # It returns whether the awaited thing came within so many seconds.


def start_ours(kind: Kind, path: Path, setup: Setup) -> Outcome:
    """A row that compiles is timed once, and any other is the median of the repetitions."""
    model = str(path), "--device", setup.device, "-ncmoe", str(setup.n_cpu_moe)
    if kind in ("first-serve", "serve"):
        return _until_ready([*RINGLET, "serve", *model], None, setup, once=kind == "first-serve")
    if kind in ("first-start", "start"):
        command = [*RINGLET, "run", *model, PROMPT, "--raw", "-n", TOKENS, "--seed", "0"]
        outcome = _timed(command, None, _first_byte, setup, once=kind == "first-start")
        return outcome | _pytorchs_start(setup) if kind == "start" else outcome
    words = ["info", *model[:3]] if kind == "info" else ["--help" if kind == "help" else kind]
    return _timed([*RINGLET, *words], None, _exit, setup)


def start_peer(kind: Kind, path: Path, setup: Setup, peer: Peer) -> Outcome:
    """At its best: with a small context, no fitting and no warm-up run."""
    quick = *peer.options(path), "--ctx-size", "4096", "--fit", "off", "--no-warmup"
    if kind == "serve":
        return _until_ready([peer.program("llama-server"), *quick], peer.environment, setup)
    command = peer.program("llama-completion"), *quick, "--prompt", PROMPT, "-n", TOKENS
    plain = "--no-conversation", "--no-display-prompt", "--seed", "0"
    return _timed([*command, *plain], peer.environment, _first_byte, setup)


def _pytorchs_start(setup: Setup) -> Outcome:
    script = f"import torch; torch.empty(1, device={setup.device!r}); print(flush=True)"
    seconds = _timed([sys.executable, "-c", script], None, _first_byte, setup).get("value")
    return {"remark": f"PyTorch alone starts in {seconds:.2f} s"} if seconds else {}


def _first_byte(process: Process, patience: float) -> bool:
    assert process.stdout
    return bool(select.select([process.stdout], [], [], patience)[0] and process.stdout.read(1))


def _exit(process: Process, patience: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=patience)
    return process.returncode == 0


def _until_ready(
    command: Sequence[str], environment: Environment, setup: Setup, *, once: bool = False
) -> Outcome:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def is_healthy(process: Process, patience: float) -> bool:
        deadline = time.perf_counter() + patience
        while process.poll() is None and time.perf_counter() < deadline:
            with suppress(OSError):
                (connection := HTTPConnection("127.0.0.1", port, timeout=patience)).request("GET", "/health")
                if connection.getresponse().status == 200:
                    return True
            time.sleep(0.02)
        return False

    address = "--host", "127.0.0.1", "--port", str(port)
    return _timed([*command, *address], environment, is_healthy, setup, once=once)


def _timed(
    command: Sequence[str],
    environment: Environment,
    wait: Wait,
    setup: Setup,
    *,
    once: bool = False,
) -> Outcome:
    times = []
    for _ in range(1 if once else setup.repetitions):
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start = time.perf_counter()
            with subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
            ) as process:
                try:
                    came = wait(process, setup.patience)
                    times.append(time.perf_counter() - start)
                finally:
                    process.kill()
            if not came and times[-1] >= setup.patience:
                return {"error": f"No result within {setup.patience:g} s."}
            if not came:
                log.seek(0)
                return {"error": log.read().strip().rpartition("\n")[2] or "It wrote no reply."}
    return {"value": statistics.median(times)}
