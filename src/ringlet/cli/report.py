"""Benchmark results on stdout, for a person or for a program."""

import json
from collections.abc import Mapping, Sequence

from ringlet.bench.speed import Case, Result


def print_json(ours: Sequence[Result], theirs: Mapping[Case, Result], *, model: str, device: str) -> None:
    records = [
        {**_record(result, theirs.get(result.case)), "model": model, "device": device} for result in ours
    ]
    print(json.dumps(records, indent=2), flush=True)


def print_table(ours: Sequence[Result], theirs: Mapping[Case, Result], *, model: str, device: str) -> None:
    """In Markdown, so that it can be pasted."""
    cells = [_cells(result, theirs.get(result.case)) for result in ours]
    widths = {title: max(len(title), *(len(row[title]) for row in cells)) for title in cells[0]}
    titles = {title: title for title in widths}
    rule = {title: ":".rjust(width, "-") for title, width in widths.items()}
    print(f"{model} on {device}\n")
    for row in (titles, rule, *cells):
        print("|", " | ".join(row[title].rjust(width) for title, width in widths.items()), "|", flush=True)


def _record(result: Result, peer: Result | None) -> dict[str, object]:
    record: dict[str, object] = {
        "test": result.case.name,
        "depth": result.case.depth,
        "batch": result.case.batch,
        "tokens_per_second": result.tokens_per_second,
        "deviation": result.deviation,
        "bandwidth_share": result.bandwidth_share,
    }
    if peer:
        record["peer_tokens_per_second"] = peer.tokens_per_second
        record["peer_deviation"] = peer.deviation
        record["ratio"] = result.tokens_per_second / peer.tokens_per_second
    return record


def _cells(result: Result, peer: Result | None) -> dict[str, str]:
    cells = {
        "test": result.case.name,
        "depth": str(result.case.depth),
        "batch": str(result.case.batch),
        "tokens/s": _speed(result),
        "of copy bandwidth": "" if result.bandwidth_share is None else f"{result.bandwidth_share:.1%}",
    }
    if peer:
        cells["llama.cpp tokens/s"] = _speed(peer)
        cells["ratio"] = f"{result.tokens_per_second / peer.tokens_per_second:.2f}"
    return cells


def _speed(result: Result) -> str:
    return f"{result.tokens_per_second:.1f} ± {result.deviation:.1f}"
