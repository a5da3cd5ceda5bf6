import pytest
import torch

from ringlet.check.inputs import random_matrix
from ringlet.device import CPU
from ringlet.ops.matrix import Matrix
from ringlet.ops.op import Store
from ringlet.ops.packed_matmul import layout
from ringlet.quant import TYPES


@pytest.mark.parametrize("name", TYPES)
def test_repacking_is_undone_byte_for_byte(name, monkeypatch):
    width = max(TYPES[name].block, 32) * 3
    monkeypatch.setattr(layout, "SLICE_WEIGHTS", 2 * width)
    whole = random_matrix(name, 9, width)
    resident = layout.make_resident(Store(CPU), Matrix.stack(whole.cut(4, 9), whole.cut(0, 4)))
    assert torch.equal(layout.restore(resident, TYPES[name], width).blocks, whole.pieces[0].blocks.roll(5, 0))


@pytest.mark.parametrize("name", TYPES)
def test_weights_stay_within_five_percent_of_the_file(name):
    matrix = random_matrix(name, 4, 576 if 576 % TYPES[name].block == 0 else 768)
    planes = layout.make_resident(Store(CPU), matrix)
    assert sum(plane.nbytes for plane in planes if plane is not None) <= 1.05 * matrix.nbytes
