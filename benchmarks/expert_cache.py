"""What `--moe-cache-mib` gains as the cache fills, with all experts in host memory.

    python -m benchmarks.expert_cache MODEL [--mib 4096] [--skew 0.5] [-t 8]

Random weights route evenly, so `--skew` adds a random bias to each router. The tokens are random too.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ringlet.backends.base import SamplingMetadata
from ringlet.backends.registry import open_backend
from ringlet.bench.speed import Bench, Case, place
from ringlet.config import EngineConfig
from ringlet.engine.worker.expert_cache import PERIOD
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.graph.ops.expert_cache import MISSING, CachedRoute

ROUNDS = 16


def load(path: Path, config: EngineConfig, skew: float) -> Bench:
    placement = place(path, [Case(0, PERIOD * ROUNDS)], open_backend(config), config)
    rng = np.random.default_rng(0)
    for op in placement.plan.stages[-1].ops:
        if isinstance(op, CachedRoute):
            op.router.bias[:] += skew * rng.standard_normal(op.router.experts)
    return Bench(ModelRunner(placement.plan, placement.budget()))


def rounds(bench: Bench) -> Iterator[str]:
    """Yield each round's speed, its swaps included. The first has none, and its first step is not timed."""
    case, caches = Case(0, PERIOD * ROUNDS), bench.runner.plan.stages[-1].expert_caches
    start, timed = 0.0, -1
    for past, token in enumerate(bench.random_tokens(case.generate - 1)):
        bench.sample(bench.runner.forward([case.seq(0, [token], past)], []), [SamplingMetadata(0)])()
        if not (timed := timed + 1):
            start = time.perf_counter()
        if (past + 2) % PERIOD == 0:
            rate = timed / (time.perf_counter() - start)
            hits = np.mean([each.counts[each.slots != MISSING].sum() / each.counts.sum() for each in caches])
            yield f"To token {past + 1}: {rate:.1f} tokens/s; cached experts had {hits:.0%} of the choices."
            start, timed = time.perf_counter(), 0


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("model", type=Path)
    cli.add_argument("--mib", type=int, default=4096)
    cli.add_argument("--skew", type=float, default=0.5, help="the bias's standard deviation")
    cli.add_argument("-t", "--threads", type=int)
    args = cli.parse_args()
    options = {"n_cpu_moe": 9999, "moe_cache_mib": args.mib, "threads": args.threads, "spec_type": "none"}
    for line in rounds(load(args.model, EngineConfig.parse(**options), args.skew)):
        print(line)
