"""The table and the chart, from a comparison's JSON. The chart needs `pip install 'ringlet[charts]'`.

python -m benchmarks.compare.report RESULTS.json   writes RESULTS.md and RESULTS.svg
"""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ringlet.cli.report import markdown
from ringlet.progress import note

Record = dict[str, Any]


def write_report(path: Path) -> str:
    """Returns the table."""
    results = json.loads(path.read_text())
    records, machine = list(results["rows"].values()), results["machine"]
    title = machine["device"] + (f", {machine['threads']} threads" if machine["threads"] else "")
    cells = [_cells(record, before) for record, before in zip(records, [None, *records], strict=False)]
    table = "\n".join([f"On {title}.\n", *markdown(cells, left=2)]) + "\n"
    path.with_suffix(".md").write_text(table, encoding="utf-8")
    speeds = [record for record in records if record["unit"] == "tokens/s" and _ratio(record)]
    if not speeds:
        note("There is no chart, because no row has the speeds of both sides.")
    elif not find_spec("matplotlib"):
        note("There is no chart, because matplotlib is missing; run `pip install 'ringlet[charts]'`.")
    else:
        _draw(speeds, title, path.with_suffix(".svg"))
    return table


def _ratio(record: Record) -> float | None:
    """Above 1 where Ringlet is faster."""
    ours, theirs = (record.get(side, {}).get("value") for side in ("ringlet", "peer"))
    if not ours or not theirs:
        return None
    return theirs / ours if record["unit"] == "s" else ours / theirs


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _cells(record: Record, before: Record | None) -> dict[str, str]:
    def figure(side: str) -> str:
        outcome = record.get(side, {})
        return _number(outcome["value"]) if "value" in outcome else "failed" if outcome else ""

    return {
        "model": "" if before and before["model"] == record["model"] else record["model"],
        "test": record["test"],
        "unit": record["unit"],
        "Ringlet": figure("ringlet"),
        "llama.cpp": figure("peer"),
        "speed-up": f"{ratio:.2f}×" if (ratio := _ratio(record)) else "",
        "remark": record.get("ringlet", {}).get("remark", ""),
    }


def _label(record: Record) -> str:
    ours, theirs = (_number(record[side]["value"]) for side in ("ringlet", "peer"))
    return f"{_ratio(record):.2f}×: {ours} against {theirs} tokens/s"


def _draw(records: list[Record], title: str, out: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from benchmarks.kernel_chart import STYLE

    panels: dict[str, list[Record]] = {}
    for record in records:
        panels.setdefault(record["model"], []).append(record)
    with rc_context(STYLE):
        figure = Figure((8, 0.6 + 0.25 * len(records) + 0.35 * len(panels)), layout="constrained")
        figure.suptitle(f"Ringlet's speed over llama.cpp's on {title}")
        heights = [len(rows) for rows in panels.values()]
        column = figure.subplots(len(panels), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
        for axes, (model, rows) in zip(column, panels.items(), strict=True):
            bars = axes.barh([row["test"] for row in rows], [_ratio(row) for row in rows], color="#3b78b5")
            axes.bar_label(bars, list(map(_label, rows)), padding=3, bbox={"color": "white", "pad": 0})
            axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
            axes.set(xlim=(0, 1.7 * max(1, *map(_ratio, records))), ylim=(len(rows) - 0.4, -0.6))
            axes.set_title(model, loc="left")
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("results", type=Path)
    print(write_report(cli.parse_args().results), end="")
