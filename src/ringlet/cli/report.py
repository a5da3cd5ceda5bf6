"""Prints benchmark results as Markdown tables or JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from ringlet.bench.profile import Line, Profile
from ringlet.bench.speed import Case, Result

Profiles = Iterable[tuple[Case, Sequence[Profile]]]


def print_json(
    ours: Sequence[Result], theirs: Mapping[Case, Result], profiles: Profiles, *, model: str, device: str
) -> None:
    stages = dict(profiles)
    records = [
        {**_record(result, theirs.get(result.case)), "model": model, "device": device}
        | ({"profiles": list(map(asdict, stages[result.case]))} if stages else {})
        for result in ours
    ]
    print(json.dumps(records, indent=2), flush=True)


def print_table(
    ours: Sequence[Result], theirs: Mapping[Case, Result], profiles: Profiles, *, model: str, device: str
) -> None:
    print(f"{model} on {device}\n")
    print(*markdown([_cells(result, theirs.get(result.case)) for result in ours]), sep="\n", flush=True)
    for case, stages in profiles:
        for p in stages:
            rates = f"{p.bytes_per_second / 1e9:,.0f} GB/s and {p.operations_per_second / 1e12:.3g} TFLOP/s"
            print(f"\n{case.name}, depth {case.depth}, batch {case.batch}: a {p.tokens}-token step")
            print(f"on {p.device}, with floors at {rates}\n")
            print(*markdown([*map(_kernel_cells, [*p.lines, _total(p.lines)])], left=2), sep="\n", flush=True)


def markdown(rows: Sequence[Mapping[str, str]], *, left: int = 0) -> Iterator[str]:
    """Yield the lines of a Markdown table. All but the first `left` columns are right-aligned."""
    widths = {title: max(len(title), 2, *(len(row[title]) for row in rows)) for title in rows[0]}
    pads = dict(zip(widths, [str.ljust] * left + [str.rjust] * len(widths), strict=False))
    rule = {title: pads[title](":", width, "-") for title, width in widths.items()}
    for row in ({title: title for title in widths}, rule, *rows):
        yield f"| {' | '.join(pads[title](row[title], width) for title, width in widths.items())} |"


def _total(lines: Sequence[Line]) -> Line:
    figures = ((line.seconds, line.nbytes, line.operations, line.floor_seconds) for line in lines)
    return Line("step", "", 1, *map(sum, zip(*figures, strict=True)))


def _kernel_cells(line: Line) -> dict[str, str]:
    def number(value: float, digits: int) -> str:
        return f"{value:,.{digits}f}" if value else ""

    return {
        "op": line.op.replace(" | ", ", "),
        "kernel": line.kernel,
        "count": str(line.count),
        "µs each": number(1e6 * line.seconds / line.count, 1),
        "MB each": number(line.nbytes / line.count / 1e6, 2),
        "GFLOP each": number(line.operations / line.count / 1e9, 2),
        "µs": number(1e6 * line.seconds, 0),
        "floor µs": number(1e6 * line.floor_seconds, 0),
        "of floor speed": f"{line.floor_seconds / line.seconds:.0%}"
        if line.floor_seconds * line.seconds
        else "",
    }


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
