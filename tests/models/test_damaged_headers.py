"""Whatever happens to a header, loading gives a model that runs, or one line that says why not."""

import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ringlet
from ringlet.gguf import GGUFFile
from tests.support.model_files import Converted, rewritten
from tests.support.vocabularies import sentencepiece

MOST_BYTES = 16 << 20  # of Python's and NumPy's objects; the files are under 1 MB
ODD_NUMBERS = [np.uint32(0), np.int32(-1), np.uint32(2**31), np.uint64(2**63), np.float32("nan")]
OPTIONAL_KEYS = ["nextn_predict_layers", "rope.scaling.factor", "attention.recurrent_layers"]


@pytest.fixture(scope="module", params=["llama3", "qwen35"])
def sound(request, tmp_path_factory):
    """Between them: both tokenizers, a rotation, RoPE's factors and a recurrent layer."""
    folder = tmp_path_factory.mktemp("sound")
    path = Converted(request.param, "Q4_0", rotate=32).write(folder)
    others = sentencepiece({}) | {"llama.rope.dimension_count": None}
    path = rewritten(path, folder / "sound.gguf", others if request.param == "llama3" else {})
    assert runs(path)
    return path


def runs(path):
    try:
        with ringlet.load(path, device="cpu", context=64) as model:
            model.generate(model.tokenize("a b") or [0], max_tokens=1)
    except ringlet.RingletError as error:
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 1000
        return False
    return True


def header_size(path):
    return min(record.start for record in GGUFFile(path).tensors.values())


def test_any_key_may_be_absent_or_hold_anything(sound, tmp_path):
    metadata = GGUFFile(sound).metadata
    optional = {f"{metadata['general.architecture']}.{key}": 1 for key in OPTIONAL_KEYS}
    for key, value in {**metadata, **optional}.items():
        others = ODD_NUMBERS if isinstance(value, int | float) else [["a"], np.array([0, 2**40])]
        for other in [None, *others]:
            runs(rewritten(sound, tmp_path / "changed.gguf", {key: other}))


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_overwritten_bytes(sound, random):
    content, end = bytearray(sound.read_bytes()), header_size(sound)
    for _ in range(random.randint(1, 3)):
        junk = random.choice([random.randbytes(1), struct.pack("<Q", 1 << random.randrange(64)), bytes(4)])
        place = random.randrange(end)
        content[place : place + len(junk)] = junk
    path = sound.with_name(f"{random.getrandbits(64)}.gguf")
    path.write_bytes(content)
    tracemalloc.start()
    try:
        runs(path)
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
    path.unlink()


@settings(max_examples=40)
@given(st.data())
def test_a_file_cut_anywhere_is_refused(sound, data):
    content = sound.read_bytes()
    length = data.draw(st.integers(1, header_size(sound)) | st.integers(1, len(content) - 32))
    path = sound.with_name(f"{length}.gguf")
    path.write_bytes(content[:length])
    with pytest.raises(ringlet.ModelError, match="is truncated"):
        ringlet.load(path, device="cpu")
    path.unlink()
