"""Measures the same cases with llama.cpp's llama-bench and llama-batched-bench."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ringlet.backends.base import Backend
from ringlet.backends.common.backend import place_of
from ringlet.bench.speed import Case, Result
from ringlet.config import EngineConfig
from ringlet.engine.planning.plan import Plan
from ringlet.errors import InputError, RingletError
from ringlet.host import count_cores
from ringlet.progress import note

# These show llama.cpp at its best: its default micro-batch of 512 costs it prefill speed.
BATCH_SIZE = 2048
_CONTEXT_MULTIPLE = 256  # llama.cpp rounds each sequence's context to a multiple of this.


class Peer:
    """llama.cpp's programs in `folder`, on our device, with our cache types and threads."""

    def __init__(self, folder: Path, backend: Backend, config: EngineConfig) -> None:
        self._folder, self._backend, self._config = folder, backend, config
        # A build that has been moved finds its shared libraries only through this variable.
        libraries = filter(None, [str(folder.absolute()), os.environ.get("LD_LIBRARY_PATH")])
        self.environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
        self.program("llama-bench")
        if backend.info.is_accelerator and "(none)" in self.run("llama-bench", "--list-devices"):
            raise InputError(f"The llama-bench in {folder} finds no GPU. Give --peer a GPU build.")

    def measure(
        self, path: Path, cases: Sequence[Case], repetitions: int, like: Plan | None = None
    ) -> dict[Case, Result]:
        """Run llama.cpp once for each depth and batch, with its layers and experts placed `like` ours."""
        results: dict[Case, Result] = {}
        for (_, batch), group in groupby(cases, lambda case: (case.depth, case.batch)):
            note("Running llama.cpp...")
            measure = self._measure_alone if batch == 1 else self._measure_together
            try:
                results |= measure(self.options(path, like), list(group), repetitions)
            except InputError:
                raise
            except (ValueError, KeyError, TypeError) as error:
                raise RingletError(
                    f"The llama.cpp in {self._folder} did not report the tests asked of it. Update it."
                ) from error
        return results

    def options(self, path: Path, like: Plan | None = None) -> list[str]:
        """Return the options that all of llama.cpp's programs share."""
        backend, config = self._backend, self._config
        batch_size = str(config.max_prefill_tokens or BATCH_SIZE)
        placement = ["--n-gpu-layers", "0", "--device", "none"]
        if backend.info.is_accelerator:
            count = like.gpu_layers if like and like.gpu_layers < like.depth else None
            layers = 999 if count is None else count and count + 1  # llama.cpp counts the head.
            placement = ["--n-gpu-layers", str(layers), "--split-mode", "none"]
            placement += ["--main-gpu", str(place_of(backend).index)]
            if config.n_cpu_moe and not config.override_tensor:
                placement += ["--n-cpu-moe", str(config.n_cpu_moe)]
            elif like and (hosted := "|".join(map(str, sorted(like.host_experts.layers)))):
                placement += ["--override-tensor", rf"blk\.({hosted})\.ffn_.*_exps=CPU"]
        model = ["--model", str(path), "--threads", str(config.threads or count_cores())]
        batches = ["--batch-size", batch_size, "--ubatch-size", batch_size]
        k, v = config.cache_type_k or "f16", config.cache_type_v or "f16"
        return [*model, "--flash-attn", "on", *placement, *batches, "--cache-type-k", k, "--cache-type-v", v]

    def program(self, name: str) -> str:
        if not (program := shutil.which(self._folder.absolute() / name)):
            raise InputError(f"There is no {name} in {self._folder}. Give --peer the folder that holds it.")
        return str(program)

    def run(self, name: str, *arguments: str) -> str:
        done = subprocess.run(
            [self.program(name), *arguments],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            last_words = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise RingletError(
                f"{name} failed ({last_words}). Use a file that llama.cpp can run, or leave out --peer."
            )
        return done.stdout

    def _measure_alone(self, options: list[str], cases: list[Case], repetitions: int) -> dict[Case, Result]:
        printed = self.run(
            *("llama-bench", *options, "--output", "json", "--repetitions", str(repetitions)),
            *("--n-prompt", _listed([case.prompt for case in cases if case.prompt])),
            *("--n-gen", _listed([case.generate for case in cases if case.generate])),
            *("--n-depth", str(cases[0].depth)),
        )
        rows = {Case(row["n_prompt"], row["n_gen"], row["n_depth"]): row for row in json.loads(printed)}
        return {case: Result(case, rows[case]["avg_ts"], rows[case]["stddev_ts"]) for case in cases}

    def _measure_together(
        self, options: list[str], cases: list[Case], repetitions: int
    ) -> dict[Case, Result]:
        """Run llama-batched-bench, whose prompt stands for a decode's depth. A first run warms it up."""
        results = {}
        for case in cases:
            each = -(-case.context // case.batch // _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
            printed = self.run(
                *("llama-batched-bench", *options, "--output-format", "jsonl"),
                *("-npp", str(case.prompt or case.depth), "-ntg", str(case.generate)),
                *("-npl", _listed([case.batch] * (1 + repetitions)), "--ctx-size", str(case.batch * each)),
            )
            # The output is not valid JSON: the speed that was not asked for reads -nan.
            _, *rates = re.findall(rf'"speed_{case.name[:2]}": ([0-9.]+)', printed)
            results[case] = Result.of(case, [float(rate) for rate in rates])
        return results


def _listed(counts: list[int]) -> str:
    return ",".join(map(str, counts)) or "0"
