"""How much of this machine the process may use, and how it starts its workers. Private."""

import math
import os
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    (limit,) = _limits("memory.max") or _limits("memory/memory.limit_in_bytes") or [sys.maxsize]
    return min(psutil.virtual_memory().available, limit - psutil.Process().memory_info().rss)


@cache
def count_cores() -> int:
    """Count physical cores, within the affinity and the quota. Two threads of a core share its SIMD units."""
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if sys.platform != "darwin":  # macOS has no CPU affinity.
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    quota = _limits("cpu.max") or _limits("cpu/cpu.cfs_quota_us") + _limits("cpu/cpu.cfs_period_us")
    return min(cores, max(math.floor(quota[0] / quota[1]), 1)) if len(quota) == 2 else cores


def _limits(name: str) -> list[int]:
    """Return the numbers in a cgroup file, or none if it is missing or says that there is no limit."""
    words = (CGROUP / name).read_text().split() if (CGROUP / name).exists() else []
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def start_module(
    name: str, *arguments: str, pipes: bool = False, variables: Mapping[str, str] = {}
) -> "subprocess.Popen[bytes]":
    """Run a module silently, with this process's `sys.path`. `multiprocessing` would rerun its script."""
    path = os.pathsep.join(map(str, sys.path))
    environment = {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **variables}
    ends, command = subprocess.PIPE if pipes else subprocess.DEVNULL, (sys.executable, "-P", "-m", name)
    return subprocess.Popen(
        (*command, *arguments), env=environment, stdin=ends, stdout=ends, stderr=subprocess.DEVNULL
    )
