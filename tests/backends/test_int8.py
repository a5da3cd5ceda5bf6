"""The int8 matmuls round exactly as the emulation does with which their accuracy was measured."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import int8_accuracy as emulation
from ringlet.backends.base import Bucket
from ringlet.backends.triton.matmul.stream_k import PARTIAL_SUMS, pick_tile, schedule
from ringlet.check.harness.inputs import normal, random_matrix, random_packed, rows
from ringlet.check.harness.step_case import StepCase
from ringlet.graph.trace import linear
from ringlet.quant import TYPES, Packed
from ringlet.weights import Matrix, Rotation
from tests.support.engines import absent_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def ternary(name, height, width, rotation):
    """Even rows have only the codes of a ternary file, odd ones also the code 3. The last row is zero."""
    kind = TYPES[name]
    planes = kind.split(random_packed(name, height, width).blocks.clone())
    planes.codes[::2] %= 3
    planes.scales[-1] = 0
    return Matrix((Packed(kind, kind.join(planes)),), rotation)


@pytest.mark.parametrize(("name", "width"), [("Q2_0", 256), ("PQ2_0", 4352)])
def test_the_kernel_for_row_gains_equals_pytorch(name, width, kernel_backend):
    from ringlet.backends.triton.matmul.folding import gains_by_kernel, gains_of

    matrix = ternary(name, 5, width, None)
    codes, scales, _ = kernel_backend.repacker.make_resident(kernel_backend.new_store(), matrix)
    codes[2, -1], scales[1, -1] = -1 << 30, -7  # The last code of a row is its only 3.
    assert gains_by_kernel(codes, scales).tolist() == gains_of(codes.cpu(), scales.cpu()).tolist()


@pytest.mark.parametrize("target", ["sm_90", "sm_86"])
@pytest.mark.parametrize(
    ("product", "name", "tokens"),
    [
        (emulation.few_tokens, "Q2_0", 4),
        (emulation.many_tokens, "PQ2_0", 66),
        (emulation.unpacked, "Q4_K", 66),
    ],
)
def test_kernels_equal_the_emulation(product, name, tokens, target, kernel_backend):
    if target != "sm_90" and not kernel_backend.is_cuda:
        pytest.skip("needs a GPU")
    rotation = None if product is emulation.unpacked else Rotation(1024)
    matrix = random_matrix(name, 6, 1280) if name == "Q4_K" else ternary(name, 6, 1024, rotation)
    x = normal(tokens, matrix.width, seed=1)
    options = {"bucket": Bucket(0, tokens), "target": target, "settings": {"matmul": "all-int8"}}
    (actual,) = StepCase(lambda x: linear(x, matrix), [matrix.width], rows(tokens), **options).run(
        kernel_backend
    )
    x, actual = (rotation.forward(x) if rotation else x).to(emulation.PLACE), actual.to(emulation.PLACE)
    rounding = (product(x, matrix) - emulation.exact(x, matrix)).norm()
    # The kernels pass through fp16, which tips a few values into the next integer.
    assert (actual - product(x, matrix)).norm() < (1e-3 if tokens == 4 else 0.4) * rounding


@given(st.integers(3, 3000), st.integers(1, 300_000), st.integers(1, 120))
def test_stream_k_covers_every_slice_once_within_its_buffers(tokens, height, slices):
    device, tile = absent_gpu("sm_90").device, pick_tile(tokens)
    programs, work = schedule(tile, tokens, height, 256 * slices, device)
    tiles = -(-tokens // tile.tokens) * -(-height // (tile.teams * tile.rows))
    assert work.waves * programs * slices + work.rest == tiles * slices
    assert work.rest <= programs * work.share and programs <= tile.per_processor * device.processors
    pieces = programs + work.rest // slices
    assert pieces * tile.teams * tile.rows * tile.tokens <= PARTIAL_SUMS * device.processors
    assert work.rest // slices * tile.teams <= 4 * device.processors
