"""Buffers, the layout of weights, and the queue's failures."""

import gc
import signal
import sys
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from ringlet.backends.webgpu.core import queue
from ringlet.backends.webgpu.core.buffer import Array, Scalars
from ringlet.backends.webgpu.core.command import CommandTable
from ringlet.backends.webgpu.matmul import layout, weights
from ringlet.errors import DeviceError
from ringlet.quant import TYPES, Coding, DType, Packed
from ringlet.weights import Matrix
from tests.support.kernels import EXHAUSTIVE
from tests.support.webgpu import guarding

ROWS = np.random.default_rng(0).standard_normal((5, 301), np.float32)
SAMPLE = "Q5_K", "IQ2_XXS", "TQ1_0"


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in SAMPLE else EXHAUSTIVE) for x in TYPES])
def test_repacking_is_undone_byte_for_byte(name, webgpu_backend, monkeypatch):
    """The pieces are strided, and end inside quads and slices."""
    kind, width = TYPES[name], 3 * max(TYPES[name].block, 32)
    monkeypatch.setattr(weights, "SLICE_BYTES", 12 * kind.nbytes(width))
    whole = Packed(
        kind, np.random.default_rng(0).integers(256, size=(39, kind.nbytes(width) + 4), dtype="u1")[:, 4:]
    )
    with guarding(webgpu_backend) as backend:
        (shard,) = weights.make_resident(backend.new_store(), Matrix((whole[:5], whole[5:])))
        restored = layout.restore(backend.download(shard.quads)().view(np.uint32), kind, 39, width)
    assert np.array_equal(
        restored.blocks, kind.join(kind.split(whole.blocks)) if kind.layout else whole.blocks
    )


@pytest.mark.parametrize("name", TYPES)
def test_weights_take_little_more_than_in_the_file(name):
    kind, width = TYPES[name], 768 if 576 % TYPES[name].block else 576
    bound = 1.10 if kind.coding in (Coding.GRID, Coding.TRITS) else 1.05
    assert 4 * layout.layout_of(kind, width).words <= bound * layout.QUAD * kind.nbytes(width)


def test_copies_keep_their_order_within_a_buffer_and_through_the_host(webgpu_backend, monkeypatch):
    monkeypatch.setattr("ringlet.backends.webgpu.core.queue.PIECE_BYTES", 1000)
    b = webgpu_backend
    x, host = b.constant(ROWS), b.alloc((2, 301), DType.F32, host=True)
    before = b.download(x)
    b.copy(x[0], host[1])
    b.copy(x[3], x[0])
    b.upload(ROWS[2], x[3])
    b.copy(host[1], x[4])
    after = b.download(x.columns(7, 9))
    assert np.array_equal(b.download(b.gather(x, [1, 2, 0, 0]))(), ROWS[[1, 2, 3, 3]])
    assert np.array_equal(after(), ROWS[[3, 1, 2, 2, 0], 7:16]) and np.array_equal(before(), ROWS)


def test_logprobs_follow_a_bias_and_a_mask(webgpu_backend):
    banned, tokens, expected = np.arange(301) % 3 > 0, np.arange(5, dtype=np.int32) * 3, ROWS.copy()
    expected[1] += ROWS[0]
    expected[3, banned] = -np.inf
    expected = torch.from_numpy(expected).log_softmax(1)
    with guarding(webgpu_backend) as b:
        logits = b.constant(ROWS)
        b.add_logit_bias(logits[1], b.constant(ROWS[0]))
        b.mask_logits(logits[3], banned)
        own, ids, best = (b.download(x)() for x in b.logprobs(logits, b.constant(tokens), 4))
    assert own == pytest.approx(expected[range(5), tokens].numpy(), abs=1e-5)
    assert ids.tolist() == expected.topk(4).indices.tolist()
    assert best == pytest.approx(expected.topk(4).values.numpy(), abs=1e-5)


def test_too_large_a_buffer_names_the_remedy(webgpu_backend):
    with pytest.raises(DeviceError, match=r"smaller context \(-c\)"):
        webgpu_backend.alloc((1 << 42,), DType.F32)


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_failed_allocation_names_the_remedy(webgpu_backend):
    import resource

    if not webgpu_backend.device.is_software:
        pytest.skip("Only a software driver allocates from the process's own memory.")
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (900 << 20), limits[1]))
    try:
        with pytest.raises(DeviceError, match=r"ran out of memory; .* \(-ngl\)"):
            webgpu_backend.alloc((1 << 28,), DType.F32)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_kernel_that_the_driver_refuses_names_the_remedy(webgpu_backend):
    with pytest.raises(DeviceError, match=r"(?s)cannot compile .*RINGLET_WEBGPU_DISABLE=all.*nonsense"):
        webgpu_backend.queue.pipeline("nonsense", ())


def counting_launch(backend):
    """Return a launch that adds 1 to a number, and that number's buffer."""
    total = backend.constant(np.zeros((1, 1), np.float32))
    buffers = {"logits": Scalars(total), "bias": Scalars(backend.constant(np.ones((1, 1), np.float32)))}
    return backend.launch("core/add_bias", [1], 1, THREADS=32, WIDTH=1, **buffers), total


def test_on_metal_no_command_buffers_wait_for_a_later_step(webgpu_backend, monkeypatch):
    """wgpu declares a Metal device lost at 4,096 unsubmitted command buffers, of which a pass takes three."""
    b = webgpu_backend.with_device(api="Metal", submission_operations=1)
    launch, total = counting_launch(b)
    monkeypatch.setattr(b.queue, "encode", encode := Mock(wraps=b.queue.encode))
    monkeypatch.setattr(b.queue, "submit", submit := Mock(wraps=b.queue.submit))
    step = b.link([launch] * 40, b.new_store())
    submit.reset_mock()
    step()
    assert sum(len(call.args[0]) for call in encode.call_args_list) == submit.call_count == 40
    assert b.download(total)().item() == 40


def test_timing_many_launches_submits_their_passes_in_parts(webgpu_backend, monkeypatch):
    if not (queue := webgpu_backend.queue).has_timestamps:
        pytest.skip("The adapter has no timestamps.")
    launch, _ = counting_launch(webgpu_backend)
    runs = [CommandTable(launch.commands())] * 1400
    monkeypatch.setattr(queue, "submit", submit := Mock(wraps=queue.submit))
    assert len(queue.time(runs)) == 1400 and submit.call_count > 4
    assert webgpu_backend.device_timer([launch] * 2049) is None


def test_a_lost_device_is_an_error_and_not_an_abort(webgpu_backend):
    from ringlet.backends.webgpu.adapters import list_adapters
    from ringlet.backends.webgpu.core.queue import Queue

    queue = Queue(list_adapters()[0], webgpu_backend.device)
    memory = queue.allocate(16)
    queue.device.destroy()
    with pytest.raises(DeviceError, match=r"reset .* --device cpu"):
        queue.read(memory, 0, 16)()
    assert np.array_equal(webgpu_backend.download(webgpu_backend.constant(ROWS))(), ROWS)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_ends_a_wait_and_leaves_the_queue_usable(webgpu_backend):
    b, out = webgpu_backend, webgpu_backend.alloc((64 * 256,), DType.F32)
    slow = b.launch("peak", [64], THREADS=256, TURNS=1000, INT8=False, out=Array(out))
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            slow()
            arrive = b.download(out[:4])
            signal.setitimer(signal.ITIMER_REAL, 1e-3)
            arrive()
            signal.pause()
    finally:
        signal.signal(signal.SIGALRM, earlier)
    arrive = None
    assert np.array_equal(b.download(b.constant(ROWS[0, :4]))(), ROWS[0, :4])


def test_ctrl_c_before_a_mapping_arrives_leaves_the_queue_usable(webgpu_backend, monkeypatch):
    b, row = webgpu_backend, webgpu_backend.constant(ROWS[0, :4])
    arrive = b.download(row)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        library = Mock(wraps=queue.lib, WGPUMapMode_Read=queue.lib.WGPUMapMode_Read)
        library.wgpuDevicePoll.side_effect = KeyboardInterrupt
        patch.setattr(queue, "lib", library)
        arrive()
    assert library.wgpuDevicePoll.called
    arrive = library = None
    gc.collect()
    assert np.array_equal(b.download(row)(), ROWS[0, :4])
