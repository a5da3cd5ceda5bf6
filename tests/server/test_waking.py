"""What an idle server comes back with."""

import pytest

from benchmarks import synth_gguf
from ringlet.config import EngineConfig
from ringlet.engine.planning.budget import RESERVE
from ringlet.llm.loaded_model import LoadedModel
from tests.support.engines import set_free_memory


@pytest.mark.parametrize(("lost", "keeps_slots"), [(0, True), (4 << 20, False)])
def test_a_model_that_fills_its_device_wakes_with_its_slots_if_they_still_fit(
    tmp_path, monkeypatch, lost, keeps_slots
):
    path, free = tmp_path / "model.gguf", RESERVE + (40 << 20)
    synth_gguf.write(path, synth_gguf.Shape("qwen35", 4, 64, 64, 1, 1, 64, 260, 2, 4, 128), "F16", 0, 0)
    set_free_memory(monkeypatch, lambda device: free)
    model = LoadedModel(path, EngineConfig(device="cpu"))
    slots = model.driver.open_engine().occupancy().slots
    model.driver.close()
    free -= lost
    model.reload()
    engine = model.driver.open_engine()
    assert slots > 1
    assert (engine.context, engine.occupancy().slots == slots) == (model.context, keeps_slots)
