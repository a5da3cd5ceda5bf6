import contextlib
import os
import struct

import gguf
import numpy as np
import pytest

from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
VECTOR = np.array([1, -2], np.float16)


def write_sample(path, alignment=None, **options):
    """Through the gguf package, so that the reader is not judged by our own writer."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_int8("key.a", -5)
    writer.add_uint64("key.b", 2**63)
    writer.add_float64("key.c", 0.1)
    writer.add_bool("key.d", True)
    writer.add_array("words", ["é", "", "日本"])
    writer.add_array("numbers", [1, -2, 3])
    writer.add_tensor("first", MATRIX)
    writer.add_tensor("other", VECTOR)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def sample(tmp_path):
    return write_sample(tmp_path / "sample.gguf")


def overwrite(path, after, data, skip=0):
    content = bytearray(path.read_bytes())
    start = content.index(after) + len(after) + skip
    content[start : start + len(data)] = data
    path.write_bytes(content)


def refusal(path):
    with pytest.raises(ModelError) as caught:
        GGUFFile(path)
    assert "\n" not in str(caught.value)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("version", "alignment"), [(2, None), (3, None), (3, 256)])
def test_reads_values_and_tensors(tmp_path, version, alignment):
    path = write_sample(tmp_path / "sample.gguf", alignment)
    overwrite(path, b"GGUF", struct.pack("<I", version))
    file = GGUFFile(path)
    assert dict(file.metadata.under("key.")) == {"a": -5, "b": 2**63, "c": 0.1, "d": True}
    assert file.metadata["words"] == ["é", "", "日本"]
    assert file.metadata["numbers"].tolist() == [1, -2, 3]
    assert [(t.shape, t.type_id) for t in file.tensors.values()] == [((2, 3), 0), ((2,), 1)]
    assert file.tensors["first"].span == (alignment or 32)
    assert file.data("first")[:24].tobytes() == MATRIX.tobytes()
    assert file.data("other")[:4].tobytes() == VECTOR.tobytes()


def test_paths_that_hold_no_file(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.gguf")
    assert "is a directory" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (struct.pack("<Q", 8) + b'{"a": 1}', "safetensors"),
    ],
)
def test_foreign_files(tmp_path, content, cause):
    (tmp_path / "model.gguf").write_bytes(content)
    assert cause in refusal(tmp_path / "model.gguf")


def test_big_endian(tmp_path):
    assert "big-endian" in refusal(write_sample(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG))


def test_a_cut_anywhere_before_the_last_tensor(sample, tmp_path):
    content = sample.read_bytes()
    for length in range(1, GGUFFile(sample).tensors["other"].start):
        (tmp_path / f"{length}.gguf").write_bytes(content[:length])
        assert "is truncated" in refusal(tmp_path / f"{length}.gguf")


HUGE = struct.pack("<Q", 2**62)


@pytest.mark.parametrize(
    ("after", "skip", "data", "cause"),
    [
        (b"GGUF", 0, b"\1", "version 1"),
        (b"GGUF", 0, b"\4", "version 4"),
        (b"GGUF", 4, HUGE, "is truncated"),  # tensors
        (b"GGUF", 12, HUGE, "is truncated"),  # pairs
        (b"words", 8, HUGE, "is truncated"),  # strings
        (b"words", 16, HUGE, "is truncated"),  # a string's bytes
        (b"numbers", 8, HUGE, "is truncated"),
        (b"numbers", 4, b"\x09", "a value of type 9"),  # a nested array
        (b"key.a", 0, b"\x63", "a value of type 99"),
        (b"key.b", -1, b"a", "'key.a' is empty or repeated"),
        (b"first", 0, b"\5", "5 dimensions"),
        (b"other", -5, b"first", "'first' is repeated"),
        (b"other", 16, b"\x21", "'other' is misplaced"),  # off the alignment
        (b"other", 16, b"\0", "'other' is misplaced"),  # on top of the first
        (b"general.alignment", 4, b"\0", "alignment, 0,"),
        (b"general.alignment", 4, b"\x30", "alignment, 48,"),
    ],
)
def test_a_damaged_field(tmp_path, after, skip, data, cause):
    path = write_sample(tmp_path / "sample.gguf", alignment=32)
    overwrite(path, after, data, skip)
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("after", "skip", "count", "cause"),
    [
        (b"GGUF", 4, 1 << 20, "65,536 tensors and keys"),
        (b"words", 8, 1 << 23, "2,097,152 strings"),
        (b"words", 16, 200 << 20, "128 MiB"),
        (b"numbers", 8, 50 << 20, "128 MiB"),
    ],
)
def test_a_count_that_only_a_large_file_has_room_for(sample, after, skip, count, cause):
    overwrite(sample, after, struct.pack("<Q", count), skip)
    os.truncate(sample, 256 << 20)
    assert f"claims more than {cause}" in refusal(sample)


def test_no_flipped_byte_raises_anything_else(sample, tmp_path):
    content = sample.read_bytes()
    for place, byte in enumerate(content):
        path = tmp_path / f"{place}.gguf"
        path.write_bytes(content[:place] + bytes([byte ^ 0xFF]) + content[place + 1 :])
        with contextlib.suppress(ModelError):
            GGUFFile(path)
