"""The same cases, measured by llama.cpp's llama-bench."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from ringlet.bench.speed import Case, Result
from ringlet.engine.plan import Plan
from ringlet.errors import InputError, RingletError
from ringlet.progress import note

# llama.cpp at its best: its default micro-batch of 512 costs it prefill speed.
_SETTINGS = ("--flash-attn", "on", "--batch-size", "2048", "--ubatch-size", "2048", "--output", "json")


class Peer:
    def __init__(self, folder: Path) -> None:
        program = shutil.which(folder.absolute() / "llama-bench")
        if program is None:
            raise InputError(f"There is no llama-bench in {folder}. Give --peer the folder that holds it.")
        self._program = Path(program)

    def measure(
        self, path: Path, cases: Sequence[Case], *, plan: Plan, threads: int | None, repetitions: int
    ) -> dict[Case, Result]:
        """llama-bench times one sequence, so every case must have a batch of 1."""
        note("Running llama-bench...")
        device = plan.device
        rows = self._run(
            *("--model", str(path), *_SETTINGS, *_placement(plan)),
            *("--cache-type-k", device.settings.cache_type_k or "f16"),
            *("--cache-type-v", device.settings.cache_type_v or "f16"),
            *("--n-prompt", _listed([case.prompt for case in cases if case.prompt])),
            *("--n-gen", _listed([case.generate for case in cases if case.generate])),
            *("--n-depth", _listed([case.depth for case in cases])),
            *("--threads", str(threads or torch.get_num_threads()), "--repetitions", str(repetitions)),
        )
        try:
            by_case = {
                Case(row["n_prompt"], row["n_gen"], row["n_depth"], 1): row for row in json.loads(rows)
            }
            results = {c: Result(c, by_case[c]["avg_ts"], by_case[c]["stddev_ts"], None) for c in cases}
        except (ValueError, KeyError, TypeError) as error:
            raise RingletError(
                f"{self._program} did not report the tests asked of it. Use a recent build of llama.cpp."
            ) from error
        if device.is_gpu and not all(row.get("gpu_info") for row in by_case.values()):
            note("llama-bench found no GPU and ran on the CPU. Give --peer a GPU build for a fair ratio.")
        return results

    def _run(self, *arguments: str) -> str:
        # A build that has been moved finds its shared libraries only through this variable.
        libraries = filter(None, [str(self._program.parent), os.environ.get("LD_LIBRARY_PATH")])
        done = subprocess.run(
            [self._program, *arguments],
            env=os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise RingletError(
                f"llama-bench failed ({last_words}). Use a file that llama.cpp can run, or leave out --peer."
            )
        return done.stdout


def _placement(plan: Plan) -> tuple[str, ...]:
    if not plan.device.is_gpu:
        return "--n-gpu-layers", "0", "--device", "none"
    layers = 999 if plan.gpu_layers == plan.depth else plan.gpu_layers + 1  # llama.cpp counts the head
    return "--n-gpu-layers", str(layers), "--split-mode", "none", "--main-gpu", str(plan.device.place.index)


def _listed(counts: list[int]) -> str:
    return ",".join(map(str, dict.fromkeys(counts))) or "0"
