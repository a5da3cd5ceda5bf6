import numpy as np
import pytest
import torch

from ringlet.backends.cpu.matmul import layout as cpu_layout
from ringlet.backends.cpu.matmul import loading
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.triton.matmul import layout as triton_layout
from ringlet.backends.triton.matmul import loading as triton_loading
from ringlet.check.harness.inputs import random_matrix
from ringlet.quant import TYPES, Coding, Packed
from ringlet.weights import Matrix
from tests.support.engines import backend_for

LAYOUTS = {
    "triton": (lambda x: triton_loading.make_resident(REFERENCE.new_store(), x), triton_layout.restore_rows),
    "cpu": (lambda x: loading.make_resident(backend_for("cpu").new_store(), x), cpu_layout.restore_rows),
}
pytestmark = pytest.mark.parametrize("name", TYPES)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("blocks", [1, 3])
def test_repacking_is_undone_byte_for_byte(layout, name, blocks, monkeypatch):
    width, (make_resident, restore_rows) = max(TYPES[name].block, 32) * blocks, LAYOUTS[layout]
    monkeypatch.setattr(triton_loading, "SLICE_WEIGHTS", 2 * width)
    whole = random_matrix(name, 39, width)
    resident = make_resident(Matrix.stack(whole.cut(4, 39), whole.cut(0, 4)))
    for rows in slice(0, 39), slice(17, 18), slice(15, 33):
        restored = restore_rows(resident, TYPES[name], width, rows)
        assert torch.equal(torch.asarray(restored.blocks), whole.pieces[0].blocks.roll(-4, 0)[rows])


@pytest.mark.parametrize("blocks", [1, 6])
def test_the_cpus_kernel_repacks_any_bytes_as_numpy_does(name, blocks, cpu_backend, monkeypatch):
    """The pieces are strided, and end inside tiles. Each thread has several tasks."""
    kind = TYPES[name]
    row_bytes = blocks * kind.block_bytes
    monkeypatch.setattr(loading, "MAX_TASK_BYTES", 32 * row_bytes)
    monkeypatch.setattr(loading, "NUMPY_TASKS", 3)
    monkeypatch.setattr(loading, "TASK_BYTES", 16 * row_bytes)
    whole = Packed(kind, np.random.default_rng(0).integers(256, size=(299, row_bytes + 4), dtype="u1")[:, 4:])
    planes = loading.make_resident(cpu_backend.new_store(), Matrix((whole[:5], whole[5:170], whole[170:])))
    assert [x.tobytes() for x in planes] == [x.tobytes() for x in cpu_layout.repack(whole)]


@pytest.mark.parametrize("blocks", [1, 7])
def test_the_gpus_kernel_repacks_any_bytes_as_pytorch_does(name, blocks, kernel_backend):
    kind, rng = TYPES[name], np.random.default_rng(1)
    width = max(kind.block, 32) * blocks
    only_moves_bits = kind.coding != Coding.TRITS and name not in ("IQ2_XXS", "IQ2_XS", "IQ3_XXS")
    assert bool(triton_loading.moves_of(kind, width)) == (only_moves_bits and kind.dtype is None)
    if triton_loading.moves_of(kind, width):
        rows = rng.integers(256, size=(19, kind.nbytes(width)), dtype="u1")
        packed = Packed(kind, torch.tensor(rows, device=kernel_backend.device.place))
        expected = [x.contiguous().view(torch.uint8) for x in triton_layout.repack(packed) if x is not None]
        triton_loading.repack_by_kernel(kernel_backend.new_store(), packed, planes := [~x for x in expected])
        assert all(map(torch.equal, planes, expected))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_take_little_more_than_in_the_file(layout, name):
    bound = 1.10 if TYPES[name].coding in (Coding.GRID, Coding.TRITS) else 1.05
    matrix = random_matrix(name, 16, 576 if 576 % TYPES[name].block == 0 else 768)
    assert (
        sum(plane.nbytes for plane in LAYOUTS[layout][0](matrix) if plane is not None)
        <= bound * matrix.nbytes
    )
