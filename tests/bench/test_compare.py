"""`python -m benchmarks.compare`, on tiny models."""

import json
import os
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest

from benchmarks.compare import suites
from benchmarks.compare.__main__ import main
from benchmarks.compare.report import write_report
from ringlet.bench.speed import Case

# A llama-bench that decodes at 2 tokens/s.
PEER = """
import json
print(json.dumps([{"n_prompt": 0, "n_gen": 4, "n_depth": 0, "avg_ts": 2.0, "stddev_ts": 0.0}]))
"""


@pytest.fixture
def compare(tmp_path):
    with patch.dict(os.environ):
        yield lambda *options: main(["gpu", str(tmp_path), "--tiny", "--device", "cpu", "-r", "1", *options])


def test_rows_outlive_a_failure_and_a_later_run_adds_to_them(compare, tmp_path, monkeypatch):
    good = suites.GPU_ROWS[0]
    crowded = replace(good, key="crowded", case=Case(0, 32, batch=33))
    monkeypatch.setitem(suites.SUITES, "gpu", [crowded, good])
    assert compare() == 1
    (peer := tmp_path / "llama-bench").write_text(f"#!{sys.executable}\n{PEER}")
    peer.chmod(0o755)
    assert compare("--only", "peer", "--peer", str(tmp_path)) == 1
    failed, measured = json.loads((tmp_path / "gpu.json").read_text())["rows"].values()
    assert "32 sequences, not 33" in failed["ringlet"]["error"]
    assert "no llama-batched-bench" in failed["peer"]["error"]
    assert f"{measured['ringlet']['value'] / 2:.2f}×" in (tmp_path / "gpu.md").read_text(encoding="utf-8")


def test_bad_options_give_one_line(compare, tmp_path, capsys):
    (tmp_path / "gpu.json").write_text(json.dumps({"machine": "another machine", "rows": {}}))
    for options, cause in (["--rows", "70b*"], "27b-q2/tg128"), (["--only", "peer"], "--peer"), ([], "--out"):
        assert compare(*options) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ") and cause in line


def test_a_speed_up_is_above_one_for_a_higher_rate_and_for_a_shorter_time(tmp_path):
    pytest.importorskip("matplotlib")
    sides = {"model": "m", "ringlet": {"value": 300}, "peer": {"value": 100}}
    rows = {unit: sides | {"test": f"in {unit}", "unit": unit} for unit in ("tokens/s", "s")}
    (path := tmp_path / "r.json").write_text(
        json.dumps({"machine": {"device": "d", "threads": 0}, "rows": rows})
    )
    *_, rate, time = write_report(path).splitlines()
    assert "3.00×" in rate and "0.33×" in time
    assert "3.00×: 300 against 100 tokens/s" in path.with_suffix(".svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("rows", suites.SUITES.values(), ids=suites.SUITES)
def test_keys_are_distinct(rows):
    assert len({row.key for row in rows}) == len(rows)
