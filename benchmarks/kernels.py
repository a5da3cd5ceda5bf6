"""The speed of the functions in `ringlet.ops` on this GPU, each beside its baseline.

    python -m benchmarks.kernels [WORD ...] [--json FILE]

Each timing replays a CUDA graph. `python -m benchmarks.kernel_chart FILE OUT.svg` draws the results.
"""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.kernel_cases import CASES, Sizes, Work, copies
from benchmarks.timing import median_seconds, recorded
from ringlet.backends.base import Launch
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.registry import open_backend, standing_in
from ringlet.backends.triton.interpreter import interpreting
from ringlet.check.harness.watch import withheld_launches
from ringlet.config import EngineConfig

MIN_CALLS = 4  # in a graph, so that starting it costs nothing
DRY_RUN_SHRINK = 1 << 14


@dataclass
class Result:
    case: str
    seconds: float | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    baseline: str | None = None
    baseline_seconds: float | None = None  # a copy's are those that it needs for as many bytes
    error: str | None = None

    def row(self) -> str:
        rate = f"{self.bytes_per_second / 1e9:,.0f} GB/s" if self.bytes_per_second else ""
        rate = f"{self.flops_per_second / 1e12:,.0f} TFLOP/s" if self.flops_per_second else rate
        ours, theirs = (f"{s * 1e6:,.1f}" if s else "" for s in (self.seconds, self.baseline_seconds))
        ratio = f"{self.baseline_seconds / self.seconds:.2f}×" if self.seconds and theirs else ""
        return f"| {self.case} | {ours} | {rate} | {self.baseline or ''} | {theirs} | {self.error or ratio} |"


def seconds_a_call(
    backend: TorchBackend, function: Callable[..., object], inputs: Sequence[Sequence[Any]]
) -> float:
    """Results are held until the last call, so that none is written where another still sits in the cache."""
    calls = list(inputs) * (-(-MIN_CALLS // len(inputs)) if backend.is_cuda else 1)
    replay = recorded(backend, lambda: [function(*arguments) for arguments in calls])
    return median_seconds(backend, replay) / len(calls)


def measure(backend: TorchBackend, name: str, sizes: Sizes, copy_bandwidth: float) -> Result:
    result = Result(name)
    try:
        work = CASES[name](sizes)
        result.seconds = seconds_a_call(backend, work.function, work.inputs)
        result.bytes_per_second = work.moved / result.seconds or None
        result.flops_per_second = work.flops / result.seconds or None
        if work.baseline:
            result.baseline = work.baseline.name
            result.baseline_seconds = seconds_a_call(backend, work.baseline.function, work.inputs)
        elif work.moved:
            result.baseline, result.baseline_seconds = "copy", work.moved / copy_bandwidth
    except Exception as error:  # one case's failure must not cost the others' figures
        traceback.print_exc()
        result.error = f"failed: {type(error).__name__}"
    return result


def compile_together(names: Sequence[str], sizes: Sizes) -> None:
    """On all cores. What fails here is left for its case to report."""
    from ringlet.backends.triton.core.compiler import compile_all

    def launches() -> Iterator[Launch]:
        for name in names:
            with suppress(Exception):
                work: Work = CASES[name](sizes)
                with withheld_launches() as withheld:
                    work.function(*work.inputs[0])
                yield from withheld

    with suppress(Exception):
        compile_all(launches())


def report(backend: TorchBackend, names: Sequence[str], sizes: Sizes) -> dict[str, Any]:
    if backend.is_cuda:
        compile_together(names, sizes)
    bandwidth = max(w.moved / seconds_a_call(backend, w.function, w.inputs) for w in copies(sizes))
    print(f"{backend.info.name}, PyTorch {torch.__version__}. A copy moves {bandwidth / 1e9:,.0f} GB/s.\n")
    print("| case | µs | rate | baseline | its µs | speed against it |\n|---|--:|--:|---|--:|--:|")
    results = []
    for name in names:
        results.append(measure(backend, name, sizes, bandwidth))
        print(results[-1].row(), flush=True)
    return {
        "device": backend.info.name,
        "copy_bytes_per_second": bandwidth,
        "results": list(map(asdict, results)),
    }


def main() -> int:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose names hold one of these")
    cli.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    cli.add_argument("--dry-run", action="store_true", help="tiny sizes in Triton's interpreter, with no GPU")
    args = cli.parse_args()
    names = [name for name in CASES if any(word in name for word in args.words or [""])]
    if not names:
        cli.error(f"no case has such a name; the cases are {', '.join(CASES)}")
    with (
        interpreting()
        if args.dry_run
        else nullcontext(open_backend(EngineConfig.parse(device="cuda"))) as backend,
        standing_in(backend),
    ):
        figures = report(backend, names, Sizes(backend.device.place, DRY_RUN_SHRINK if args.dry_run else 1))
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1) + "\n")
    return any(result["error"] for result in figures["results"])


if __name__ == "__main__":
    sys.exit(main())
