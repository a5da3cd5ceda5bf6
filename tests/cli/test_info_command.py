import os
import re
import sys

import pytest

from benchmarks import synth_gguf
from ringlet.cli.app import run_app
from ringlet.gguf import write_gguf
from tests.support.scripted import write_scripted
from tests.support.vision import write_model
from tests.support.vocabularies import sentencepiece


@pytest.fixture
def info(ringlet):
    def run(path, *options):
        outcome = ringlet("info", path, "--device", "cpu", *options)
        assert (outcome.status, outcome.err) == (0, "")
        return [" ".join(line.split()) for line in outcome.out.splitlines()]

    return run


def test_a_plain_file(info, scripted_file):
    assert {
        f"file scripted.gguf, {scripted_file.stat().st_size / 1e6:.2f} MB",
        "architecture llama",
        f"weights {320 * (2 * 265 + 3 + 2 * 64 + 5 * 320):,}, at 32.00 bits each",
        "types F32: 12 of the tensors, 2.89 MB",
        "rotation none",
        "tokenizer byte-level BPE (qwen2), 265 tokens",
        "chat template yes",
        "layers 1",
        "trained context 2,048 tokens",
        "KV cache: 524.29 kB",
    } <= set(info(scripted_file))


@pytest.mark.parametrize(
    ("options", "cache", "verdict"),
    [
        (["-c", 64_000], "16.38 MB", "fits"),  # one head of 64, twice, in fp16
        (["-c", 64_000, "-ctk", "f16", "-ctv", "q8_0"], "12.54 MB", "fits"),
        (["-c", 10**12], "256,000.00 GB", "does not fit"),
    ],
)
def test_memory_follows_the_context_and_the_cache_types(info, scripted_file, options, cache, verdict):
    said = info(scripted_file, *options)
    assert f"KV cache: {cache}" in said
    assert said[-1].startswith(f"{verdict} the CPU")


def test_a_rotated_recurrent_file(info, tmp_path):
    synth_gguf.write(tmp_path / "model.gguf", synth_gguf.SHAPES["qwen35-tiny"], "Q2_0", 256, seed=0)
    said = "\n".join(info(tmp_path / "model.gguf"))
    for fact in (
        "types Q2_0: ",
        "\nF32: ",
        "rotation Hadamard in blocks of 256, with signs",
        "recurrent state",
    ):
        assert fact in said


def test_a_file_that_cannot_run_is_described_with_the_reason(info, tmp_path):
    keys = {"general.architecture": "mamba", "general.name": "a\x1b[2Jb"}
    said = info(write_scripted(tmp_path / "model.gguf", keys))
    assert {"architecture mamba", "name a [2Jb"} <= set(said)
    assert said[-1].startswith("cannot run") and "'mamba'" in said[-1]


def test_a_vocabulary_alone(info, tmp_path):
    write_gguf(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | sentencepiece({}), [])
    assert {"weights none", "tokenizer SentencePiece, 261 tokens"} <= set(info(tmp_path / "vocabulary.gguf"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a file's name is always Unicode")
def test_a_name_that_the_locale_cannot_read_is_printed_as_it_is(monkeypatch, capsysbinary, tmp_path):
    path = write_scripted(tmp_path / os.fsdecode(b"mod\xe8le.gguf"))
    monkeypatch.setattr(sys, "argv", ["ringlet", "info", str(path), "--device", "cpu"])
    with pytest.raises(SystemExit):
        run_app()
    assert b"mod\xe8le.gguf" in capsysbinary.readouterr().out


def test_a_damaged_file_is_an_error(ringlet, scripted_file, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(scripted_file.read_bytes()[:-1000])
    assert "truncated" in ringlet("info", tmp_path / "cut.gguf").complaint


def test_the_memory_counts_the_projector_that_run_would_take(ringlet, tmp_path):
    path = write_model("smolvlm", tmp_path)
    seeing, blind = (ringlet("info", path, "--device", "cpu", *flag).out for flag in ([], ["--no-mmproj"]))
    assert "pictures: " in seeing and "pictures: " not in blind
    totals = [float(re.search(r"memory +([0-9.]+) MB", out)[1]) for out in (seeing, blind)]
    assert totals[0] > totals[1]
