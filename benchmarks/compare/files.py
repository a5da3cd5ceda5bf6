"""Makes the model files that a folder lacks."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.compare.suites import File
from ringlet.bench.peer import Peer
from ringlet.convert import FILE_TYPES
from ringlet.errors import InputError, RingletError


def make_file(file: File, folder: Path, peer: Peer | None) -> Path:
    """In a process of its own, so that several can be made at once. It appears whole or not at all."""
    path = folder / file.name
    if path.exists():
        return path
    if not file.checkpoint:
        options = "--rotate", file.rotate, "--layers", file.layers
        _run_module("benchmarks.synth_gguf", file.shape, file.type, path, *options)
    elif file.type in FILE_TYPES:
        _run_module("ringlet", "convert", file.checkpoint, path, "--type", file.type)
    elif peer:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            source, quantized = Path(scratch, "f16.gguf"), Path(scratch, "quantized.gguf")
            _run_module("ringlet", "convert", file.checkpoint, source, "--type", "F16")
            peer.run("llama-quantize", str(source), str(quantized), file.type)
            quantized.rename(path)
    else:
        raise InputError(f"Only llama-quantize makes {file.type}. Give --peer, or --random-weights.")
    return path


def _run_module(*arguments: object) -> None:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RingletError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
