"""A file of a kernel cache that was cut short is rebuilt."""

import errno
import os

import numba
import pytest

from ringlet.backends.cpu.core.kernel import compile_cached


def double(x):
    return 2 * x


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: compile_cached(numba.cfunc, "int64(int64)", double)


@pytest.mark.parametrize(("suffix", "share"), [("nbi", 0), ("nbi", 0.5), ("nbc", 0), ("nbc", 0.9)])
def test_numba(compiled, tmp_path, suffix, share):
    compiled()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(path, int(share * path.stat().st_size))
    rebuilt, cached = compiled(), compiled()
    assert (rebuilt.ctypes(4), rebuilt.cache_hits, cached.cache_hits) == (8, 0, 1)


def test_numba_on_a_disk_that_is_still_full(compiled, monkeypatch, capsys):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._save_data", refuse)
    assert compiled().ctypes(4) == 8
    assert "No space left" in capsys.readouterr().err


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
