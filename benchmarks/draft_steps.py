"""What a step with drafts costs, over a plain one. Random weights will do.

    python -m benchmarks.draft_steps MODEL [--drafts 1,4,7,15] [--depths 16,32768] [--spec-type mtp]

It times whole steps of the engine: the pass, sampling, the commit of recurrent states and the host's share.
Only one token may be sampled, so all drafts are accepted, which is the most work. With `mtp` drafting counts.
"""

import argparse
from collections.abc import Sequence

from ringlet.backends.registry import open_backend
from ringlet.bench.timing import seconds
from ringlet.config import EngineConfig
from ringlet.engine import Engine, SamplingParams, SamplingRequest
from ringlet.engine.planning.spec_costs import MAX_VERIFY_ROWS
from ringlet.engine.spec_decode.proposer import DraftPlanner
from ringlet.hub import locate_model
from ringlet.weights import WeightFile

WARM_STEPS = 4


class Fixed(DraftPlanner):
    """Chooses as usual, so that the choice is timed too, and then takes `count` drafts."""

    count = 0

    def lengths(self, requests: Sequence[SamplingRequest]) -> dict[SamplingRequest, int]:
        super().lengths(requests)
        return dict.fromkeys(requests, self.count) if self.count else {}


def step_seconds(engine: Engine, drafts: int, depth: int, steps: int) -> float:
    def take(count: int) -> None:
        for _ in range(count):
            engine.step()

    speculation = engine._speculation
    speculation.planner = Fixed(speculation.planner.method, [], MAX_VERIFY_ROWS)
    speculation.planner.count = drafts
    request = engine.submit([0] * depth, SamplingParams(), boundaries=[])
    while len(request.tokens) < WARM_STEPS * (1 + drafts):
        engine.step()
    before, each = len(request.tokens), seconds(engine.runner.backend, lambda: take(steps)) / steps
    assert len(request.tokens) - before == steps * (1 + drafts)
    engine.cancel(request)
    return each


def numbers(text: str) -> list[int]:
    return list(map(int, text.split(",")))


def main(arguments: Sequence[str] | None = None) -> None:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("model")
    cli.add_argument("--drafts", type=numbers, default="1,4,7,15")
    cli.add_argument("--depths", type=numbers, default="16")
    cli.add_argument("--steps", type=int, default=64)
    cli.add_argument("--spec-type", choices=["lookup", "mtp"], default="lookup")
    args = cli.parse_args(arguments)
    context = max(args.depths) + MAX_VERIFY_ROWS * (args.steps + 2 * WARM_STEPS)
    config = EngineConfig.parse(spec_type=args.spec_type, context=context)
    engine = Engine(
        WeightFile(locate_model(args.model)), open_backend(config), config, allowed_token_mask=[True]
    )
    print("| depth | drafts | ms | of a plain step |\n|--:|--:|--:|--:|")
    for depth in args.depths:
        times = {drafts: step_seconds(engine, drafts, depth, args.steps) for drafts in (0, *args.drafts)}
        for drafts, each in times.items():
            print(f"| {depth:,} | {drafts} | {each * 1e3:.2f} | {each / times[0]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
