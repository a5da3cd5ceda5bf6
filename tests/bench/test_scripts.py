"""Dry runs, so that a benchmark does not first fail on a rented GPU."""

from dataclasses import replace

from benchmarks import draft_steps, products, synth_gguf


def test_products_cycle_through_separate_copies(cpu_backend, monkeypatch):
    monkeypatch.setattr(products, "CYCLED_BYTES", 100_000)
    store = cpu_backend.new_store()
    matrices = products.resident_copies(cpu_backend, store, "Q4_0", 1024, 64)
    rounding, launches = products.bind(cpu_backend, store, matrices, 1)
    assert len(launches) == len(set(matrices)) == 3
    assert products.seconds(cpu_backend, rounding, launches) > 0


def test_draft_steps_take_as_many_drafts_as_they_say(tmp_path, capsys):
    shape = replace(synth_gguf.SHAPES["qwen35-tiny"], mtp=True)
    synth_gguf.write(path := tmp_path / "mtp.gguf", shape, "Q2_0", 256, seed=0)
    for kind in "lookup", "mtp":
        draft_steps.main([str(path), "--drafts", "2,9", "--steps", "2", "--spec-type", kind])
        assert [line.split("|")[2] for line in capsys.readouterr().out.splitlines()[2:]] == [
            " 0 ",
            " 2 ",
            " 9 ",
        ]
