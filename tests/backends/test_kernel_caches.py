"""A kernel cache is keyed by all that shapes the code, and a damaged file is rebuilt."""

import os
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import ringlet
from ringlet.backends.cpu.compiler import entry
from ringlet.backends.cpu.core import kernel, machine_code
from ringlet.backends.cpu.core.arguments import pack_arguments
from ringlet.backends.cpu.core.kernel import Constant, Variant
from ringlet.disk_cache import write_entry

SOURCE = """
from typing import NamedTuple
from ringlet.backends.cpu.core.kernel import inline, jit

FACTOR, UNUSED = 2, 5

class Pair(NamedTuple):
    a: int
    b: int

@inline
def scaled(x):
    return FACTOR * x

@jit
def double(task, scratch, x, N):  # a remark
    x[task] = scaled(x[task]) + Pair(N, 1).a
"""


def variant(source=SOURCE, dtype=np.float32, constant=1):
    exec(source, scope := {"__name__": "example"})
    return Variant(scope["double"], pack_arguments((np.empty(1, dtype), Constant(constant)))[0])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("2, 5", "3, 5", True),
        ("FACTOR * x", "FACTOR + x", True),
        ("a: int\n    b: int", "b: int\n    a: int", True),
        ("@inline", "@jit", True),
        ("2, 5", "2, 6", False),
        ("# a remark", "\n", False),
    ],
)
def test_a_cpu_kernels_key_follows_what_it_names(old, new, matters):
    assert (variant(SOURCE.replace(old, new)).symbol != variant().symbol) == matters


def test_a_cpu_kernels_key_follows_its_arguments_and_the_processor(monkeypatch):
    symbols = {each.symbol for each in (variant(), variant(dtype=np.float16), variant(constant=2))}
    monkeypatch.setattr(kernel, "FEATURES", "+other")
    monkeypatch.setattr(kernel, "_compiler", kernel._compiler.__wrapped__)
    assert len(symbols | {variant().symbol}) == 4


def test_the_key_covers_all_that_the_cpus_compiler_imports():
    root = Path(ringlet.__file__).parent
    keyed = {path for pattern in kernel.COMPILER_SOURCES for path in root.glob(pattern)}
    names = {
        name
        for path in keyed
        for name in re.findall(r"^from ringlet\.(\S+) import", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    paths = {name: root.joinpath(*name.split(".")) for name in names}
    others = {
        name for name, path in paths.items() if not {path.with_suffix(".py"), path / "__init__.py"} & keyed
    }
    assert others == {"errors", "backends.cpu.core.kernel"}


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    seen, compile_object = [], entry.compile_object
    monkeypatch.setattr(entry, "compile_object", lambda *given: seen.append(given) or compile_object(*given))
    return seen


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:99] + b"?!" + x[101:]])
def test_a_damaged_cpu_kernel_is_rebuilt(compilations, tmp_path, damage):
    code = machine_code.object_code(chosen := variant())
    (path,) = tmp_path.rglob("double_*")
    path.write_bytes(damage(path.read_bytes()))
    assert [machine_code.object_code(chosen) for _ in range(2)] == [code, code]
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_a_note(compilations, tmp_path, capsys):
    (tmp_path / "ringlet").touch()
    assert machine_code.object_code(variant())
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_an_entry_that_another_process_holds_open_counts_as_saved(tmp_path, monkeypatch):
    """Windows refuses to replace an open file."""
    write_entry(tmp_path / "entry", b"code")
    monkeypatch.setattr(Path, "replace", Mock(side_effect=PermissionError))
    write_entry(tmp_path / "entry", b"code")
    with pytest.raises(PermissionError):
        write_entry(tmp_path / "other", b"code")
    assert [path.name for path in tmp_path.iterdir()] == ["entry"]


def test_a_triton_kernels_key_does_not_depend_on_what_was_hashed_before():
    tl = pytest.importorskip("triton.language")
    from triton.runtime.jit import JITFunction

    import ringlet.backends.triton.core.launch  # noqa: F401 (it mends the keys)

    def key(*, callee_first):
        size = tl.constexpr(4)

        @JITFunction
        def callee():
            return size

        @JITFunction
        def caller():
            callee()

        return (callee_first and callee.cache_key, caller.cache_key)[1]

    assert key(callee_first=True) == key(callee_first=False)


def test_triton(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    import ringlet.backends.triton.core.launch  # noqa: F401 (it installs the check)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (source := tmp_path / "empty.ttir").write_text("module { tt.func public @empty() { tt.return } }")

    def compiled():
        return triton.compile(str(source), target=GPUTarget("cuda", 90, 32))

    expected = compiled()
    (cubin,), (group,) = tmp_path.rglob("*.cubin"), tmp_path.rglob("__grp__*")
    for path in cubin, cubin.with_suffix(".json"), group:
        size = path.stat().st_size
        os.truncate(path, size - 1)
        assert (compiled().kernel, path.stat().st_size) == (expected.kernel, size)
    written = cubin.stat().st_mtime_ns
    compiled()
    assert cubin.stat().st_mtime_ns == written
