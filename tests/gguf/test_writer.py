import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Type

from ringlet.errors import InputError
from ringlet.gguf import PendingTensor, write_gguf

MATRIX = np.arange(15, dtype=np.float32).reshape(5, 3)


def matrix(chunks, name="matrix"):
    return PendingTensor(name, MATRIX.shape, 0, MATRIX.nbytes, chunks)


@pytest.mark.parametrize("alignment", [32, 128])
def test_the_gguf_package_reads_it(tmp_path, alignment):
    metadata = {
        "general.alignment": alignment,
        "flag": True,
        "half": 0.5,
        "signed": np.int16(-3),
        "text": "é",
        "words": ["a", "日本"],
        "numbers": np.array([1, -1], np.int32),
    }
    tensors = [matrix([MATRIX[:2], MATRIX[2:]]), matrix([np.asfortranarray(-MATRIX)], "negated")]
    write_gguf(tmp_path / "out.gguf", metadata, tensors)

    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert [(reader.fields[key].types, reader.fields[key].contents()) for key in metadata] == [
        ([Type.UINT32], alignment),
        ([Type.BOOL], True),
        ([Type.FLOAT32], 0.5),
        ([Type.INT16], -3),
        ([Type.STRING], "é"),
        ([Type.ARRAY, Type.STRING], ["a", "日本"]),
        ([Type.ARRAY, Type.INT32], [1, -1]),
    ]
    assert [tensor.data.tolist() for tensor in reader.tensors] == [MATRIX.tolist(), (-MATRIX).tolist()]
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


@pytest.mark.parametrize(
    ("fault", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space"), InputError)]
)
def test_a_failure_leaves_only_the_old_file(tmp_path, fault, raised):
    def chunks():
        yield MATRIX[:2]
        raise fault

    (tmp_path / "out.gguf").write_text("old")
    with pytest.raises(raised):
        write_gguf(tmp_path / "out.gguf", {}, [matrix(chunks())])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_tensor_must_have_its_declared_size(tmp_path):
    with pytest.raises(ValueError, match="declared 60 bytes and gave 24"):
        write_gguf(tmp_path / "out.gguf", {}, [matrix([MATRIX[:2]])])
    assert not list(tmp_path.iterdir())


def test_places_that_cannot_be_written(tmp_path):
    with pytest.raises(InputError, match="is a directory"):
        write_gguf(tmp_path, {}, [])
    with pytest.raises(InputError, match="Cannot write"):
        write_gguf(tmp_path / "absent" / "out.gguf", {}, [])


STALLED_WRITER = """
import sys, pathlib
from ringlet.gguf.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_partial_file_is_removed_only_once_its_writer_is_dead(tmp_path):
    def names_after_writing():
        write_gguf(tmp_path / "out.gguf", {}, [])
        return {path.name for path in tmp_path.iterdir()}

    (tmp_path / "film.mp4.0123abcd.partial").touch()
    command = [sys.executable, "-c", STALLED_WRITER, tmp_path / "out.gguf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert len(names_after_writing()) == 3
        writer.kill()
    assert names_after_writing() == {"out.gguf", "film.mp4.0123abcd.partial"}
