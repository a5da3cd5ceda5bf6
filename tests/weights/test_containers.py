"""One model, however it lies on the disk. The files come from the gguf package, not from our writer."""

import gguf
import numpy as np
import pytest

import ringlet
from ringlet.errors import ModelError
from ringlet.gguf import GGUFFile, write_gguf
from ringlet.weights import WeightFile
from tests.support.scripted import SENTENCE, WORDS, write_scripted
from tests.support.vocabularies import vocabulary


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    keys = vocabulary(words=[*WORDS, "ab"], merges=[("a", "b")])  # the package writes no empty array
    return WeightFile(write_scripted(tmp_path_factory.mktemp("containers") / "original.gguf", keys))


def rewrite(original, path, *, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in original.metadata.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, shape in original.shapes.items():
        writer.add_tensor(name, original.packed(name).dequantize().reshape(shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.iterdir())


def reply(path):
    with ringlet.load(path, device="cpu", context=64) as model:
        return model.generate("\n", temperature=0).text


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_any_alignment(original, tmp_path, alignment):
    (path,) = rewrite(original, tmp_path / "model.gguf", alignment=alignment)
    assert GGUFFile(path).alignment == alignment
    assert reply(path) == SENTENCE


@pytest.mark.parametrize("name", ["mes modèles/le 模型 [1].gguf", "blobs/sha256-6a0746a1ec1aef3e"])
def test_any_name(original, tmp_path, name):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_bytes(original.path.read_bytes())
    assert reply(str(tmp_path / name)) == SENTENCE


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_stands_for_the_whole(original, tmp_path, small_first_shard):
    parts = rewrite(original, tmp_path / "m é.gguf", split_max_tensors=5, small_first_shard=small_first_shard)
    assert len(parts) == 3 + small_first_shard
    assert reply(parts[0]) == reply(parts[-1]) == SENTENCE
    parts[1].unlink()
    assert ringlet.load_tokenizer(parts[-1]).encode("hi") == list(b"hi")


def test_a_merged_file_is_whole(tmp_path):
    assert reply(write_scripted(tmp_path / "merged.gguf", {"split.count": np.uint16(0)})) == SENTENCE


def replace_second(parts, source, old=b"", new=b""):
    parts[1].write_bytes(parts[source].read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda parts: parts[1].unlink(), "m-00002-of-00003.gguf is missing"),
        (lambda parts: replace_second(parts, 2), "00002-of-00003.gguf is not part 2 of 3"),
        (
            lambda parts: replace_second(parts, 1, b"attn_q", b"ffn_up"),
            "hold the tensor 'blk.0.ffn_up.weight'",
        ),
        (lambda parts: write_gguf(parts[1], dict(GGUFFile(parts[1]).metadata), []), "7 tensors, not 12"),
        (lambda parts: parts[1].write_bytes(parts[1].read_bytes()[:-99]), "00002-of-00003.gguf is truncated"),
    ],
)
def test_a_bad_part_is_named(original, tmp_path, harm, cause):
    parts = rewrite(original, tmp_path / "m.gguf", split_max_tensors=5)
    harm(parts)
    with pytest.raises(ModelError, match=cause):
        WeightFile(parts[0])


def test_a_renamed_part_is_told_its_name(original, tmp_path):
    first, *_ = rewrite(original, tmp_path / "m.gguf", split_max_tensors=5)
    with pytest.raises(ModelError, match=r"one of 3 parts.*NAME-00001-of-00003\.gguf"):
        WeightFile(first.rename(tmp_path / "m.gguf"))
