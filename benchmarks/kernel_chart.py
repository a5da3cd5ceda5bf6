"""Draws the results of `benchmarks.kernels --json`. Needs `pip install 'ringlet[charts]'`.

python -m benchmarks.kernel_chart RESULTS.json OUT.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Text stays text, and the same results give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ringlet", "font.size": 9}


def draw_bars(axes: Axes, results: list[dict[str, Any]], baseline: str) -> None:
    ratios = [result["baseline_seconds"] / result["seconds"] for result in results]
    bars = axes.barh([result["case"] for result in results], ratios, color="#3b78b5")
    labels = [f"{ratio:.2f}×, {r['seconds'] * 1e6:,.0f} µs" for ratio, r in zip(ratios, results, strict=True)]
    axes.bar_label(bars, labels, padding=3, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="#555555", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.25 * max(1, *ratios)), ylim=(len(results) - 0.4, -0.6))
    axes.set_title(f"Speed against {baseline}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def draw(figures: dict[str, Any], out: Path) -> None:
    """A panel for each baseline. A case that has none is left to the table."""
    panels: dict[str, list[dict[str, Any]]] = {}
    for result in figures["results"]:
        if result["baseline_seconds"]:
            panels.setdefault(result["baseline"], []).append(result)
    titles = {"copy": f"a copy of as many bytes ({figures['copy_bytes_per_second'] / 1e9:,.0f} GB/s)"}
    heights = [len(results) for results in panels.values()]
    with rc_context(STYLE):
        figure = Figure((8, 0.4 + 0.22 * sum(heights) + 0.6 * len(panels)), layout="constrained")
        figure.suptitle(f"ringlet.ops on {figures['device']}")
        column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
        for axes, (baseline, results) in zip(column, panels.items(), strict=True):
            draw_bars(axes, results, titles.get(baseline, baseline))
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cli.add_argument("results", type=Path)
    cli.add_argument("out", type=Path)
    args = cli.parse_args()
    draw(json.loads(args.results.read_text()), args.out)
