import numpy as np
import pytest
import torch

from ringlet.errors import ModelError
from ringlet.gguf import PendingTensor, write_gguf
from ringlet.quant.quantizers import QUANTIZERS, quantize
from ringlet.weights import WeightFile

WEIGHTS = torch.randn(2, 9, 256, generator=torch.Generator().manual_seed(0))


def pending(name, kind, *, values=WEIGHTS, type_id=None, shape=None):
    packed = quantize(values, kind)
    type_id = packed.type.id if type_id is None else type_id
    return PendingTensor(name, shape or values.shape, type_id, packed.nbytes, [packed.blocks.numpy()])


@pytest.fixture
def write(tmp_path):
    def write(*tensors):
        write_gguf(tmp_path / "model.gguf", {"general.architecture": "llama"}, tensors)
        return tmp_path / "model.gguf"

    return write


@pytest.mark.filterwarnings("error")
def test_types_mix_freely_and_are_not_copied(write):
    vector = pending("vector", "F32", values=WEIGHTS[0, 0, :5])
    file = WeightFile(write(vector, *(pending(kind, kind) for kind in QUANTIZERS)))
    assert file.architecture == "llama"
    assert file.shapes == {"vector": (5,)} | dict.fromkeys(QUANTIZERS, (2, 9, 256))
    assert np.array_equal(file.packed("vector").dequantize(), WEIGHTS[0, :1, :5])
    for kind in QUANTIZERS:
        first, second = file.packed(kind), file.packed(kind)
        assert np.array_equal(first.dequantize(), quantize(WEIGHTS, kind).dequantize())
        assert np.shares_memory(first.blocks, second.blocks)
        assert file.rotation(kind) is None


def test_weights_outlive_their_file_object(write):
    packed = WeightFile(write(pending("a", "F32"))).packed("a")
    assert np.array_equal(packed.dequantize(), WEIGHTS.view(18, 256))


@pytest.mark.parametrize("kind", ["Q2_0", "PQ2_0"])
def test_the_two_layouts_of_id_42_are_told_apart(write, kind):
    either = pending("either", kind, values=WEIGHTS[0, :1, :128], type_id=42)  # both pad to 64 bytes
    file = WeightFile(write(either, pending("large", kind, type_id=42)))
    assert file.packed("either").type.name == kind
    assert np.array_equal(file.packed("large").dequantize(), quantize(WEIGHTS, kind).dequantize())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"type_id": 15}, "'a' as Q8_K, which is no type of weights"),
        ({"type_id": 999}, "'a' as the unknown type 999"),
        ({"type_id": 42}, "'a' has 4,896 bytes where Q2_0 takes 1,296"),
        ({"shape": (19, 256)}, "'a' has 4,896 bytes where Q8_0 takes 5,168"),
        ({"shape": (96, 48)}, "which Q8_0 cannot hold"),
        ({"shape": (0, 256)}, "which Q8_0 cannot hold"),
    ],
)
def test_a_bad_record_is_refused_on_opening(write, fault, cause):
    with pytest.raises(ModelError, match=cause):
        WeightFile(write(pending("a", "Q8_0", **fault), pending("b", "F32")))


def test_a_cut_in_the_last_tensor(write):
    path = write(pending("a", "F32"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelError, match="is truncated"):
        WeightFile(path)


def test_an_absent_tensor_is_named(write):
    with pytest.raises(ModelError, match="lacks the tensor b"):
        WeightFile(write(pending("a", "F32"))).packed("b")
