"""The time from a process's start to the first byte of its reply, through each side's command line."""

import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.compare.ours import Setup
from benchmarks.compare.results import Outcome
from ringlet.bench.peer import Peer

PROMPT, TOKENS = "The capital of France is", "16"


def start_ours(path: Path, setup: Setup) -> Outcome:
    command = sys.executable, "-m", "ringlet", "run", str(path), PROMPT, "--raw", "--device", setup.device
    return _first_byte(
        [*command, "-n", TOKENS, "--seed", "0", "-ncmoe", str(setup.n_cpu_moe)], None, setup.patience
    )


def start_peer(path: Path, setup: Setup, peer: Peer) -> Outcome:
    """At its best: with a small context, no fitting and no warm-up run."""
    command = peer.program("llama-completion"), *peer.options(path), "--prompt", PROMPT, "-n", TOKENS
    quick = "--ctx-size", "4096", "--fit", "off", "--no-warmup"
    plain = "--no-conversation", "--no-display-prompt", "--seed", "0"
    return _first_byte([*command, *quick, *plain], peer.environment, setup.patience)


def _first_byte(command: Sequence[str], environment: Mapping[str, str] | None, patience: float) -> Outcome:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            try:
                select.select([process.stdout], [], [], patience)
                elapsed = time.perf_counter() - start
                reply, _ = process.communicate(timeout=max(patience - elapsed, 0))
            except subprocess.TimeoutExpired:
                return {"error": f"No result within {patience:g} s."}
            finally:
                process.kill()
        log.seek(0)
        if process.returncode or not reply.strip():
            return {"error": log.read().strip().rpartition("\n")[2] or "It wrote no reply."}
    return {"value": elapsed}
