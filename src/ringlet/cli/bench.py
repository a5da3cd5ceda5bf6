"""`ringlet bench`: its parameters, and the cases that they ask for."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ringlet.cli.parameters import DeviceName, GpuLayers, KeyType, ModelName, ValueType
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.errors import InputError
from ringlet.progress import note
from ringlet.settings import read_settings


def bench(
    model: ModelName,
    prompt: Annotated[
        str, Option("-p", "--prompt", metavar="N,...", help="Prompt lengths; 0 skips.")
    ] = "512",
    generate: Annotated[
        str, Option("-n", "--generate", metavar="N,...", help="Reply lengths; 0 skips.")
    ] = "128",
    depth: Annotated[
        str, Option("-d", "--depth", metavar="N,...", help="Tokens already in the context.")
    ] = "0",
    batch: Annotated[str, Option("--batch", metavar="N,...", help="Sequences that run together.")] = "1",
    threads: Annotated[int | None, Option("-t", "--threads", min=1, metavar="N", help="CPU threads.")] = None,
    repetitions: Annotated[
        int, Option("-r", "--repetitions", min=1, metavar="N", help="Runs of each test.")
    ] = 5,
    device: DeviceName = "auto",
    gpu_layers: GpuLayers = None,
    cache_type_k: KeyType = None,
    cache_type_v: ValueType = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, not a table.")] = False,
    peer: Annotated[
        Path | None, Option(metavar="DIR", help="Also run the llama-bench in DIR, and give the ratio.")
    ] = None,
) -> None:
    """Measure prefill (pp) and decode (tg) in tokens/s, as llama-bench does."""
    lengths = [(count, 0) for count in _counts("-p", prompt) if count]
    lengths += [(0, count) for count in _counts("-n", generate) if count]
    depths, batches = _counts("-d", depth), _counts("--batch", batch, least=1)
    if not lengths:
        raise InputError("-p 0 and -n 0 leave nothing to measure. Raise one of them.")
    if peer and batches != [1]:
        raise InputError(
            "llama-bench has nothing like --batch. Leave out --peer, and compare with llama-batched-bench."
        )

    from ringlet.bench.peer import Peer
    from ringlet.bench.speed import Case, measure, place
    from ringlet.cli.report import print_json, print_table
    from ringlet.device import pick_device
    from ringlet.hub import locate_model

    cases = [Case(p, n, depth, batch) for batch in batches for depth in depths for p, n in lengths]
    with clean_exit_on_signals():
        chosen = pick_device(
            device, read_settings({"cache_type_k": cache_type_k, "cache_type_v": cache_type_v})
        )
        llama_bench = Peer(peer) if peer else None
        path = locate_model(model)
        placement = place(path, cases, chosen, gpu_layers)
        # The peer goes first, while this process holds no weights on the device.
        theirs = (
            llama_bench.measure(path, cases, plan=placement.plan, threads=threads, repetitions=repetitions)
            if llama_bench
            else {}
        )
        ours = []
        for result in measure(placement, cases, threads=threads, repetitions=repetitions):
            ours.append(result)
            note(f"Measured {result.case.name} ({len(ours)} of {len(cases)}).")
    (print_json if as_json else print_table)(ours, theirs, model=path.name, device=placement.plan.hardware)


def _counts(option: str, text: str, *, least: int = 0) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) >= least for part in parts):
        raise InputError(f"{option} is {text!r}. Give whole numbers from {least} up, separated by commas.")
    return list(dict.fromkeys(map(int, parts)))
