"""Where one step's time goes on a GPU.

    python -m benchmarks.profile_step MODEL.gguf [--prefill N] [--batch N] [--depth N]

Launches overlap, so each is charged the time from the end of the one before it to its own end.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from ringlet.device import pick_device
from ringlet.engine.budget import fit
from ringlet.engine.plan import Plan
from ringlet.engine.runner import Runner
from ringlet.ops.batch import PAGE, Chunk, count_pages
from ringlet.ops.sample import Draw
from ringlet.weights import WeightFile

STEPS = 4  # the first is not counted


def report(runner: Runner, *, prefill: int, batch: int, depth: int) -> None:
    pages = count_pages(depth + max(prefill, 1))
    chunks = [
        Chunk([1] * max(prefill, 1), depth, range(i * pages, (i + 1) * pages), i, i) for i in range(batch)
    ]
    draws = [Draw(i, uniform=0.5, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05) for i in range(batch)]

    def step() -> None:
        runner.draw(runner.forward([], chunks) if prefill else runner.forward(chunks, []), draws)

    step()
    runner.device.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(STEPS):
            step()
        runner.device.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    kernels = sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"] + e["dur"])
    kernels = kernels[len(kernels) // STEPS - 1 :]
    times = defaultdict(list)
    for before, kernel in pairwise(kernels):
        label = f"{kernel['name'][:20]} {kernel['args']['grid']} after {before['name'][:16]}"
        times[label].append(kernel["ts"] + kernel["dur"] - before["ts"] - before["dur"])
    print(f"{'kernel and grid':<62}{'count':>6}{'µs each':>9}{'µs':>9}")
    for label, spans in sorted(times.items(), key=lambda item: -sum(item[1])):
        total = sum(spans) / (STEPS - 1)
        print(f"{label:<62}{len(spans) // (STEPS - 1):>6}{sum(spans) / len(spans):>9.1f}{total:>9.0f}")
    print(f"{'step':<77}{sum(map(sum, times.values())) / (STEPS - 1):>9.0f}")


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("model", type=Path)
    for name, default in ("--prefill", 0), ("--batch", 1), ("--depth", 0):
        cli.add_argument(name, type=int, default=default)
    args = cli.parse_args()
    plan = Plan(WeightFile(args.model), pick_device("cuda"))
    context = args.batch * count_pages(args.depth + args.prefill + 1) * PAGE
    runner = Runner(plan, fit(plan, context, args.batch))
    report(runner, prefill=args.prefill, batch=args.batch, depth=args.depth)
