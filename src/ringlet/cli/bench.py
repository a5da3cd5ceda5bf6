"""`ringlet bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ringlet.cli.engine_flags import BATCHING, DISK_CACHE, PICTURES, SPECULATIVE, engine_flags
from ringlet.cli.parameters import ModelName
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.config import EngineConfig
from ringlet.errors import InputError
from ringlet.progress import note


@engine_flags(without=("context", *BATCHING, *DISK_CACHE, *PICTURES, *SPECULATIVE))
def bench(
    model: ModelName,
    prompt: Annotated[
        str, Option("-p", "--prompt", metavar="N,...", help="Prefill lengths in tokens; 0 skips prefill.")
    ] = "512",
    generate: Annotated[
        str, Option("-n", "--generate", metavar="N,...", help="Decode lengths in tokens; 0 skips decode.")
    ] = "128",
    depth: Annotated[
        str, Option("-d", "--depth", metavar="N,...", help="Tokens already in the context.")
    ] = "0",
    batch: Annotated[str, Option("--batch", metavar="N,...", help="Sequences per batch.")] = "1",
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, metavar="N", help="Runs of each test.")
    ] = 5,
    profile: Annotated[
        bool, Option("--profile", help="Also list each kernel's time and its roofline floor.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, not a table.")] = False,
    peer: Annotated[
        Path | None, Option(metavar="DIR", help="Also run the llama.cpp build in DIR, and compare.")
    ] = None,
    *,
    config: EngineConfig,
) -> None:
    """Measure prefill (pp) and decode (tg) in tokens/s, as llama-bench does."""
    lengths = [(count, 0) for count in _counts("-p", prompt) if count]
    lengths += [(0, count) for count in _counts("-n", generate) if count]
    depths, batches = _counts("-d", depth), _counts("--batch", batch, minimum=1)
    if not lengths:
        raise InputError("-p 0 and -n 0 leave nothing to measure. Raise one of them.")
    if peer and max(batches) > 1 and max(depths) and any(p for p, _ in lengths):
        raise InputError("llama-batched-bench cannot read prompts at a depth. Leave out --peer, or add -p 0.")

    import torch

    from ringlet.backends.registry import open_backend
    from ringlet.bench.peer import Peer
    from ringlet.bench.profile import profile as profile_step
    from ringlet.bench.speed import Bench, Case, place
    from ringlet.cli.report import print_json, print_table
    from ringlet.engine.worker.model_runner import ModelRunner
    from ringlet.host import count_cores
    from ringlet.hub import locate_model
    from ringlet.models.layers.pooling import Task

    cases = [Case(p, n, depth, batch) for batch in batches for depth in depths for p, n in lengths]
    with clean_exit_on_signals():
        config = config.updated(spec_type="none")
        backend = open_backend(config)
        torch.set_num_threads(config.threads or count_cores())  # PyTorch measures the hardware's limits.
        llama_cpp = Peer(peer, backend, config) if peer else None
        placement = place(path := locate_model(model), cases, backend, config)
        plan, budget = placement.plan, placement.budget().capped(config.max_prefill_tokens)
        if plan.task != Task.GENERATE and any(case.generate for case in cases):
            if not (cases := [case for case in cases if case.prompt]):
                plan.task.require(Task.GENERATE)
            note("This model generates no text, so only prefill is measured.")
        if profile and plan.stages[0].offloads:
            raise InputError(
                "--profile cannot time experts on the CPU. Drop --profile, or use a smaller file."
            )
        placement.announce(budget)
        # The peer goes first, while this process holds no weights on the device.
        theirs = llama_cpp.measure(path, cases, repetitions, plan) if llama_cpp else {}
        with plan.backend.in_use():
            for stage in plan.stages:  # before the weights fill the memory
                stage.backend.copy_bandwidth()
                if profile:
                    stage.backend.matrix_rate()
            loaded, ours = Bench(ModelRunner(plan, budget)), []
            for case in cases:
                ours.append(loaded.measure(case, repetitions))
                note(f"Measured {case.name} ({len(ours)} of {len(cases)}).")
            # Last, because a GPU's profiler slows the launches that come after it.
            profiles = ((case, profile_step(loaded, case, repetitions)) for case in cases if profile)
            report = print_json if as_json else print_table
            report(ours, theirs, profiles, model=path.name, device=plan.hardware)


def _counts(option: str, text: str, *, minimum: int = 0) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) >= minimum for part in parts):
        raise InputError(f"{option} is {text!r}. Give whole numbers from {minimum} up, separated by commas.")
    return list(dict.fromkeys(map(int, parts)))
