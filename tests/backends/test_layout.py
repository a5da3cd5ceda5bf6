import pytest
import torch

from ringlet.backends.cpu.matmul import layout as cpu_layout
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.triton.matmul import layout as triton_layout
from ringlet.check.harness.inputs import random_matrix
from ringlet.quant import TYPES, Coding
from ringlet.weights import Matrix

LAYOUTS = {"triton": triton_layout, "cpu": cpu_layout}
pytestmark = [
    pytest.mark.parametrize("name", TYPES),
    pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS),
]


@pytest.mark.parametrize("blocks", [1, 3])
def test_repacking_is_undone_byte_for_byte(layout, name, blocks, monkeypatch):
    width = max(TYPES[name].block, 32) * blocks
    monkeypatch.setattr(layout, "SLICE_WEIGHTS", 2 * width)
    whole = random_matrix(name, 39, width)
    resident = layout.make_resident(REFERENCE.new_store(), Matrix.stack(whole.cut(4, 39), whole.cut(0, 4)))
    for rows in slice(0, 39), slice(17, 18), slice(15, 33):
        restored = layout.restore_rows(resident, TYPES[name], width, rows)
        assert torch.equal(restored.blocks, whole.pieces[0].blocks.roll(-4, 0)[rows])


def test_weights_take_little_more_than_in_the_file(layout, name):
    bound = 1.10 if TYPES[name].coding in (Coding.GRID, Coding.TRITS) else 1.05
    matrix = random_matrix(name, 16, 576 if 576 % TYPES[name].block == 0 else 768)
    planes = layout.make_resident(REFERENCE.new_store(), matrix)
    assert sum(plane.nbytes for plane in planes if plane is not None) <= bound * matrix.nbytes
