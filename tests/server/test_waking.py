"""What an idle server comes back with."""

import pytest

from benchmarks import synth_gguf
from ringlet.device import Device
from ringlet.engine.budget import RESERVE
from ringlet.llm.pipeline import Pipeline


@pytest.mark.parametrize(("lost", "keeps_slots"), [(0, True), (4 << 20, False)])
def test_a_model_that_fills_its_device_wakes_with_its_slots_if_they_still_fit(
    tmp_path, monkeypatch, lost, keeps_slots
):
    path, free = tmp_path / "model.gguf", RESERVE + (40 << 20)
    synth_gguf.write(path, synth_gguf.Shape("qwen35", 4, 64, 64, 1, 1, 64, 260, 2, 4, 128), "F16", 0, 0)
    monkeypatch.setattr(Device, "free_memory", lambda device: free)
    pipeline = Pipeline(path, device="cpu", context=None)
    slots = pipeline.driver.open_engine().occupancy().slots
    pipeline.driver.close()
    free -= lost
    pipeline.reload()
    engine = pipeline.driver.open_engine()
    assert slots > 1
    assert (engine.context, engine.occupancy().slots == slots) == (pipeline.context, keeps_slots)
