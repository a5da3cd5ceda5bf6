import os
import threading
from pathlib import Path

import pytest

from ringlet.gguf.read_ahead import reading_ahead


def finish_reading():
    for thread in threading.enumerate():
        if thread.name == "read-ahead":
            thread.join(60)
            assert not thread.is_alive()


def test_a_file_is_read_to_its_end_while_the_block_lasts(tmp_path, monkeypatch):
    (path := tmp_path / "model.gguf").write_bytes(bytes(1000))
    monkeypatch.setattr("ringlet.gguf.read_ahead.CHUNK_BYTES", 64)
    with path.open("rb", buffering=0) as ours:  # A duplicate of its descriptor shares its position.
        monkeypatch.setattr(Path, "open", lambda *given, **more: os.fdopen(os.dup(ours.fileno()), "rb", 0))
        with reading_ahead(path):
            finish_reading()
        assert ours.tell() == 1000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["absent", ".", "x" * 5000])
def test_what_is_no_file_is_left_alone(tmp_path, name):
    with reading_ahead(tmp_path / name):
        finish_reading()
