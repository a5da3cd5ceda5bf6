import sys
import threading

import psutil
import pytest

from ringlet.gguf import GGUFFile
from ringlet.gguf.read_ahead import reading_ahead
from tests.support.model_files import Synthetic


def finish_reading():
    for thread in threading.enumerate():
        if thread.name == "read-ahead":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
def test_a_file_that_is_opened_later_finds_its_pages_mapped(tmp_path, monkeypatch):
    path = Synthetic("llama-tiny", "Q8_0").write(tmp_path)
    monkeypatch.setattr("ringlet.gguf.read_ahead.CHUNK_BYTES", 1 << 16)
    with reading_ahead(path) as pages:
        finish_reading()
    file = GGUFFile(path)
    del pages
    (mapped,) = (each for each in psutil.Process().memory_maps() if each.path == str(file.path))
    assert mapped.rss == mapped.size >= file.size


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["absent", ".", "x" * 5000])
def test_what_is_no_file_is_left_alone(tmp_path, name):
    with reading_ahead(tmp_path / name):
        finish_reading()
