"""The CPU's kernels beside other users of the cores."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from ringlet import host, ops
from ringlet.backends.cpu.core import threads, work
from ringlet.backends.cpu.core.kernel import jit
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.registry import standing_in
from ringlet.check.cases import CASES
from ringlet.check.harness.inputs import normal
from ringlet.weights import hadamard
from tests.support.engines import backend_for

BESIDE_NUMBAS_POOL = """
import numba, torch, ringlet

torch.set_num_threads(2)
for _ in range(2):
    assert ringlet.ops.fwht(torch.ones(64, 64))[:, 0].eq(8).all()
    assert torch.get_num_threads() == 2
    assert numba.njit(parallel=True)(lambda x: x.sum())(torch.ones(9).numpy()) == 9
assert numba.threading_layer() == "workqueue"
"""


@jit
def sign_scratch(task, scratch, out):
    """Take a while, and write the first number of this thread's scratch."""
    for i in range(1 << 16):
        scratch[1] = scratch[1] * 0.5 + i
    out[task] = int(scratch[0])


@pytest.mark.parametrize("name", ["gemm, ragged tiles", "attention, llama", "delta"])
def test_the_number_of_threads_changes_no_bit(name, cpu_backend):
    alone, *others = (CASES[name].run(cpu_backend.with_device(processors=count)) for count in (1, 2, 7))
    assert all(torch.equal(alone, other) for other in others)


def test_a_run_needs_no_helper_to_arrive(cpu_backend, monkeypatch):
    late = []
    monkeypatch.setattr(threads._helpers, "start", lambda *job: late.append(job))
    x = normal(100, 64)
    with standing_in(cpu_backend):
        ops.fwht(x, out=x)
    ((job, _, count),), run = late, threads.ENTRY(threads.entry_points(threads.LOOPS)[0])
    assert count == 3
    for thread in 1, 2:  # When they do arrive, they find nothing to do.
        run(thread, None, job)
    assert torch.allclose(x, hadamard(normal(100, 64), 64), atol=1e-5)


def test_helpers_take_tasks_and_then_go_to_sleep(cpu_backend):
    seen, where, deadline = set(), np.zeros(3, np.int32), time.monotonic() + 60
    table = threads.LaunchTable([CpuLaunch(sign_scratch, 3, cpu_backend.device, where)])
    table._scratch[:, 0] = range(3)
    while len(seen) < 3:
        assert time.monotonic() < deadline
        table.run()
        seen |= {*where.tolist()}
    while not all(alarm.empty() for alarm in threads._helpers._alarms):  # Each must tire to take its alarm.
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_helpers_do_not_keep_old_jobs(cpu_backend):
    table = threads.LaunchTable([CpuLaunch(sign_scratch, 3, cpu_backend.device, np.zeros(3, np.int32))])
    for _ in range(50):
        table.run()
    while threads._helpers._board[work.BUSY // 8]:
        time.sleep(0.01)
    table.run()
    assert len(threads._helpers._kept) < 10


def test_two_python_threads_share_the_helpers(cpu_backend):
    def transform_often(seed):
        x = normal(200, 256, seed=seed)
        return all(torch.allclose(ops.fwht(x), hadamard(x, 256), atol=1e-5) for _ in range(30))

    before = torch.get_num_threads()
    with standing_in(cpu_backend), ThreadPoolExecutor(2) as pool:
        assert all(pool.map(transform_often, range(2)))
    assert torch.get_num_threads() == before


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
def test_a_forked_worker_starts_helpers_of_its_own(cpu_backend):
    def collate(items):
        return ops.fwht(items[0]), sum(thread.name == "ringlet" for thread in threading.enumerate())

    items = [normal(100, 64, seed=seed) for seed in range(4)]
    with standing_in(cpu_backend):
        ops.fwht(items[0])
        loader = DataLoader(
            items, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
        )
        for x, (y, helpers) in zip(items, loader, strict=True):
            assert helpers == 2 and torch.allclose(y, hadamard(x, 64), atol=1e-5)


@pytest.mark.targets
def test_kernels_compile_and_run_beside_numbas_own_pool(tmp_path):
    variables = os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", BESIDE_NUMBAS_POOL], env=variables, check=True)
    assert list(tmp_path.rglob("elementwise_rows_*"))


@pytest.mark.parametrize(
    ("files", "affinity", "cores"),
    [
        ({}, 16, 8),
        ({}, 3, 3),
        ({"cpu.max": "max 100000"}, 16, 8),
        ({"cpu.max": "250000 100000"}, 16, 2),
        ({"cpu.max": "50000 100000"}, 16, 1),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 16, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16, 8),
    ],
)
@pytest.mark.skipif(sys.platform == "darwin", reason="has no affinity")
def test_threads_are_physical_cores_within_the_quota(files, affinity, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr("ringlet.backends.cpu.backend.count_cores", host.count_cores.__wrapped__)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical=True: 16 if logical else 8)
    monkeypatch.setattr(host.psutil.Process, "cpu_affinity", lambda self: list(range(affinity)))
    assert backend_for("cpu").device.processors == cores
    assert backend_for("cpu", threads=5).device.processors == 5
