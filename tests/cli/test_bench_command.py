import json
import sys

import pytest
import torch

from ringlet.backends.common import limits
from ringlet.convert import convert
from tests.support.encoders import save_encoder

# Answers as llama-bench does, at 1,000 tokens/s plus the depth, and keeps its arguments beside itself.
PEER = """
import json, pathlib, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
pathlib.Path(__file__).with_name("given.json").write_text(json.dumps(given))
counts = lambda name: [int(count) for count in given[name].split(",")]
lengths = [(p, 0) for p in counts("--n-prompt") if p] + [(0, n) for n in counts("--n-gen") if n]
rows = [(p, n, depth, 1000.0 + depth, 5.0) for depth in counts("--n-depth") for p, n in lengths]
print(json.dumps([dict(zip(["n_prompt", "n_gen", "n_depth", "avg_ts", "stddev_ts"], row)) for row in rows]))
"""

BATCHED_PEER = """
import sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
for run, batch in enumerate(given["-npl"].split(",")):
    print('{"speed_pp": -nan, "speed_tg": %f}' % (int(given["-npp"]) + run * int(batch)))
"""


@pytest.fixture(scope="module", autouse=True)
def small_bandwidth_buffer():
    """No test here depends on the true bandwidth, and filling the real buffer takes seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "COPY_BYTES", 1 << 20)
        yield
    limits.copy_bandwidth.cache_clear()


@pytest.fixture
def bench(ringlet, scripted_file):
    return lambda *options: ringlet("bench", scripted_file, "--device", "cpu", "-r", 1, *options)


def write_peer(folder, source, name="llama-bench"):
    (folder / name).write_text(f"#!{sys.executable}\n{source}")
    (folder / name).chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["-p", "8,16", "-n", 2], [("pp8", 0, 1), ("pp16", 0, 1), ("tg2", 0, 1)]),
        (["-p", 0, "-n", 2, "-d", "0,8", "--batch", 2], [("tg2", 0, 2), ("tg2", 8, 2)]),
        (["-p", 8, "-n", 0], [("pp8", 0, 1)]),
    ],
)
def test_json_lists_each_test(bench, options, expected):
    records = json.loads(bench(*options, "--json").out)
    assert [(record["test"], record["depth"], record["batch"]) for record in records] == expected
    assert all(record["tokens_per_second"] > 0 for record in records)


def test_the_peer_gets_the_same_settings_and_a_ratio(bench, scripted_file, tmp_path):
    threads = torch.get_num_threads()
    done = bench("-p", 8, "-n", 2, "-d", "0,4", "-t", threads, "--json", "--peer", write_peer(tmp_path, PEER))
    records = json.loads(done.out)
    assert [record["peer_tokens_per_second"] for record in records] == [1000, 1000, 1004, 1004]
    assert records[3]["ratio"] == pytest.approx(records[3]["tokens_per_second"] / 1004)
    expected = {"--model": str(scripted_file), "--flash-attn": "on", "--ubatch-size": "2048"}
    expected |= {"--threads": str(threads), "--repetitions": "1", "--n-gpu-layers": "0"}
    assert expected.items() <= json.loads((tmp_path / "given.json").read_text()).items()


def test_batches_go_to_the_batched_peer_whose_first_run_only_warms_up(bench, tmp_path):
    write_peer(write_peer(tmp_path, PEER), BATCHED_PEER, "llama-batched-bench")
    done = bench("-p", 0, "-n", 2, "-d", 5, "--batch", "1,3", "-r", 2, "--json", "--peer", tmp_path)
    assert [record["peer_tokens_per_second"] for record in json.loads(done.out)] == [1005, 5 + 3 * 1.5]


def test_a_profile_counts_each_op_and_its_work(bench):
    (record,) = json.loads(bench("-p", 8, "-n", 0, "-d", 64, "--profile", "--json").out)
    (profile,) = record["profiles"]
    lines = {line["op"]: line for line in profile["lines"]}
    down, attention = lines["matmul F32 [320, 320]"], [x for x in profile["lines"] if x["op"] == "Attention"]
    assert (down["count"], down["operations"]) == (2, 2 * 2 * 8 * 320 * 320)
    assert down["nbytes"] == 2 * (4 * 320 * 320 + 8 * 320 * (2 + 4))
    assert down["floor_seconds"] == pytest.approx(
        max(
            down["nbytes"] / profile["bytes_per_second"],
            down["operations"] / profile["operations_per_second"],
        )
    )
    assert sum(line["operations"] for line in attention) == 4 * 320 * sum(range(65, 73))  # on the slowest
    assert all(line["seconds"] > 0 for line in lines.values())
    assert bench("-p", 0, "-n", 1, "--profile").out.splitlines()[-1].startswith("| step ")


def test_the_table_has_both_speeds(bench, tmp_path):
    *_, titles, _, row = bench("-p", 0, "-n", 2, "--peer", write_peer(tmp_path, PEER)).out.splitlines()
    cells = dict(zip(*(map(str.strip, line.split("|")) for line in (titles, row)), strict=True))
    assert (cells["test"], cells["llama.cpp tokens/s"]) == ("tg2", "1000.0 ± 5.0")
    assert cells["of copy bandwidth"].endswith("%")


@pytest.mark.parametrize(
    ("source", "cause"),
    [("exit('loading\\ncannot load it')", "failed (cannot load it)"), ("print('[]')", "did not report")],
)
def test_a_failing_peer_gives_one_line(bench, tmp_path, source, cause):
    assert cause in bench("--peer", write_peer(tmp_path, source)).complaint


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-p", "8,x"], "-p is '8,x'"),
        (["-d", -1], "-d is '-1'"),
        (["--batch", 0], "from 1 up"),
        (["-p", 0, "-n", 0], "nothing to measure"),
        (["--peer", "nowhere"], "no llama-bench in nowhere"),
        (["--peer", "nowhere", "--batch", 4, "-d", 8], "cannot read prompts at a depth"),
    ],
)
def test_bad_options_give_one_line(bench, options, cause):
    assert cause in bench(*options).complaint


def test_a_model_that_cannot_generate_has_no_decode_speed(ringlet, tmp_path):
    save_encoder("bert", tmp_path / "bert")
    convert(tmp_path / "bert", path := tmp_path / "bert.gguf", type="F32")
    both, decode = (
        ringlet("bench", path, "--device", "cpu", "-r", 1, "-p", p, "-n", 2, "--json") for p in (8, 0)
    )
    assert [record["test"] for record in json.loads(both.out)] == ["pp8"] and "only prefill" in both.err
    assert decode.status == 1 and "cannot generate" in decode.err
