"""The prefix cache on disk: what comes back after a restart, and what must not."""

import os
import random
import shutil
import stat
import struct
import zlib

import numpy as np
import pytest

from ringlet.backends.reference.backend import REFERENCE
from ringlet.engine import SamplingParams
from ringlet.engine.disk_cache.keys import PromptKeys
from ringlet.engine.disk_cache.store import FOLDER, DiskStore, Entry
from ringlet.errors import InputError
from ringlet.graph.ops.state import PAGE
from ringlet.weights import Adapter, WeightFile
from tests.support.adapters import Lora
from tests.support.engines import backend_for, configured, new_engine
from tests.support.model_files import Converted, rewritten
from tests.support.serving import serving, wait_until

CHAT = random.Random(0).choices(range(256), k=700)
OTHER = CHAT[::-1]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: Converted(name).write(folder) for name in ("llama", "qwen35", "gemma3-capped")}


def start(path, folder, backend=REFERENCE, adapters=(), **options):
    options = {"context": 2048, "max_num_seqs": 1, "max_prefill_tokens": 128} | options
    engine = new_engine(WeightFile(path, adapters), backend, cache_dir=str(folder), **options)
    for pools in engine.runner.workspaces[0].caches.values():
        for pool in pools:  # Whatever is not restored then shows.
            backend.upload(np.full_like(values := backend.download(pool)(), np.nan, values.dtype), pool)
    return engine


def ask(engine, prompt, cached=True):
    boundaries = [len(prompt) - 1] if cached else None
    params = SamplingParams(temperature=0)
    engine.run_until_done(
        r := engine.submit(prompt, params, max_tokens=1, boundaries=boundaries, logprobs=True)
    )
    return r


def cached_tokens(engine, prompt):
    """Also holds the answer to that of a cold run."""
    warm, cold = ask(engine, prompt), ask(engine, prompt, cached=False)
    ours, expected = ([value for _, value in r.logprobs[0].top_logprobs] for r in (warm, cold))
    np.testing.assert_allclose(ours, expected, atol=0.01, equal_nan=False)
    return warm.num_cached_tokens


def save(path, folder, *prompts, **options):
    engine = start(path, folder, **options)
    for prompt in prompts:
        ask(engine, prompt)
        while engine.save_while_idle():
            pass
    engine.close()


def files(folder, kind="*"):
    return sorted((folder / FOLDER).glob(f"{kind}/*"), key=lambda path: int(path.name.partition("-")[0]))


@pytest.mark.parametrize(
    ("name", "whole", "edited"), [("llama", 576, 384), ("qwen35", 599, 343), ("gemma3-capped", 576, 384)]
)
def test_a_conversation_resumes_after_a_restart(paths, tmp_path, monkeypatch, name, whole, edited):
    monkeypatch.setattr("ringlet.engine.disk_cache.loader.BATCH_BYTES", 100_000)
    ask(engine := start(paths[name], tmp_path), CHAT[:600])
    engine.close()
    engine = start(paths[name], tmp_path)
    assert bool(engine.runner.budget.swa_pages) == name.startswith("gemma")
    assert cached_tokens(engine, CHAT[:400] + OTHER[:20]) == edited
    assert cached_tokens(engine, CHAT[:620]) == whole  # Memory now has the start, which ends inside a page.
    assert cached_tokens(engine, [OTHER[0], *CHAT[1:200]]) == 0


def test_pages_that_a_restore_skipped_pass_for_no_window(paths, tmp_path):
    save(paths["gemma3-capped"], tmp_path, CHAT)
    engine = start(paths["gemma3-capped"], tmp_path)
    ask(engine, OTHER[:200], cached=False)  # Its pages are free again, but still have their windows.
    assert cached_tokens(engine, CHAT) == 640
    assert cached_tokens(engine, CHAT[:130]) == 0


@pytest.mark.parametrize(("name", "cache_type"), [("llama", "q5_1"), ("qwen35", "f16")])
def test_the_kernels_caches_come_back_bit_for_bit_even_from_the_host(paths, tmp_path, name, cache_type):
    backend = backend_for(cache_type_k=cache_type, cache_type_v="q8_0")
    engine = start(paths[name], tmp_path, backend, context=384, kv_offload=True)
    saver, engine._saver = engine._saver, None
    for prompt in CHAT[:321], OTHER[:380]:
        ask(engine, prompt)
    saver.close()
    engine.close()
    warm = start(paths[name], tmp_path / "unused", backend)
    ask(warm, CHAT[:321])
    turn = CHAT[:320] + OTHER[:20]
    ours, expected = ask(start(paths[name], tmp_path, backend), turn), ask(warm, turn)
    assert ours.num_cached_tokens == expected.num_cached_tokens == 320
    assert ours.logprobs == expected.logprobs


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "bit": flip_a_bit,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "longer": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "version": lambda path: path.write_bytes(b"RLKV\2\0\0\0" + path.read_bytes()[8:]),
    "foreign": lambda path: shutil.copy(next(p for p in path.parent.iterdir() if p != path), path),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_deleted(tmp_path, damage):
    store, data = DiskStore(tmp_path, 1 << 20), np.arange(200, dtype=np.uint8)
    for entry in (entries := [Entry("page", 64, digit * 32) for digit in "ab"]):
        assert store.write(entry, [data[:50], data[50:]], stamp=1)
    damage(store.folder / entries[0].name)
    assert not store.read(entries[0], found := np.zeros_like(data)) and not store.has(entries[0])
    assert store.read(entries[1], found) and (found == data).all()


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "page"), ("qwen35", "state"), ("gemma3-capped", "swa_page")]
)
def test_a_damaged_prompt_is_read_anew_and_saved_again(paths, tmp_path, name, kind):
    save(paths[name], tmp_path, CHAT[:300])
    sound = (victim := files(tmp_path, kind)[-1]).read_bytes()
    flip_a_bit(victim)
    engine = start(paths[name], tmp_path)
    assert cached_tokens(engine, CHAT[:300]) < 256
    engine.close()
    assert victim.stat().st_size == len(sound)
    assert cached_tokens(start(paths[name], tmp_path), CHAT[:300]) >= 256


def test_an_entry_is_tied_to_the_model_its_adapters_and_its_settings(paths, tmp_path):
    path, prompt = paths["llama"], CHAT[:70]
    twin = rewritten(
        path, tmp_path / "twin.gguf", {}, edits={"blk.0.attn_k.weight": lambda data: data.fill(0)}
    )
    os.utime(twin, ns=(0, path.stat().st_mtime_ns))
    assert twin.stat().st_size == path.stat().st_size
    lora = Lora().write(path)
    starts = [
        lambda: start(path, tmp_path),
        lambda: start(twin, tmp_path),
        lambda: start(path, tmp_path, rope_freq_base=50.0),
        lambda: start(path, tmp_path, configured(REFERENCE, cache_type_k="f16")),
        lambda: start(path, tmp_path, configured(REFERENCE, cache_type_k="bf16")),
        lambda: start(path, tmp_path, adapters=[Adapter(lora)]),
        lambda: start(path, tmp_path, adapters=[Adapter(lora, 0.5)]),
        lambda: start(path, tmp_path, adapters=[Adapter(Lora(rank=2).write(path))]),
    ]
    for expected in 0, PAGE:
        for engine in (each() for each in starts):
            assert ask(engine, prompt).num_cached_tokens == expected
            engine.close()


def test_without_cache_prompt_nothing_is_read_or_written(paths, tmp_path):
    save(paths["llama"], tmp_path, CHAT[:70])
    engine = start(paths["llama"], tmp_path)
    assert ask(engine, CHAT[:200], cached=False).num_cached_tokens == 0
    engine.close()
    assert len(files(tmp_path)) == 1


def test_the_folder_keeps_its_size_and_evicts_the_oldest_prompt_from_its_end(tmp_path):
    store, data = DiskStore(tmp_path, 10 * 1012), [np.zeros(1000, np.uint8)]
    (own := store.folder / "page/notes.txt").write_text("a user's")
    (abandoned := store.folder / f"page/64-{'0' * 32}.k2j4").write_bytes(bytes(500))
    os.utime(abandoned, ns=(0, 0))
    first, second, third = ([Entry("page", 64 * n, digit * 32) for n in range(1, 13)] for digit in "abc")
    for stamp, entries in enumerate([first[:4], second[:4]], 1):
        assert all(store.write(entry, data, stamp * 10**9) for entry in entries)
    assert store.touch(first[:5], 3 * 10**9) == first[4:5]
    assert all(store.write(entry, data, 4 * 10**9) for entry in third[:5])
    assert [sum(map(store.has, entries)) for entries in (first, second, third)] == [4, 1, 5]
    assert store.has(second[0])
    assert [store.write(entry, data, 4 * 10**9) for entry in third[5:]] == [True] * 5 + [False] * 2
    assert own.exists() and not abandoned.exists()


def test_the_folder_may_be_deleted_at_any_time(tmp_path):
    store = DiskStore(tmp_path / "cache", 1 << 20)
    for entry in (Entry("page", 64, digit * 32) for digit in "ab"):
        assert store.write(entry, [np.zeros(8, np.uint8)], stamp=1) and store.has(entry)
        shutil.rmtree(tmp_path / "cache")


def test_the_stored_format_is_version_1_and_private(tmp_path):
    (tmp_path / FOLDER).mkdir(0o755)
    store, entry = DiskStore(tmp_path, 1 << 20), PromptKeys(b"model", np.arange(100)).entry("state", 70)
    store.write(entry, [np.frombuffer(b"abcd", np.uint8)], stamp=1)
    (path,) = files(tmp_path)
    assert path.relative_to(store.folder).as_posix() == (name := "state/70-0208a848966a56fb98ee49ec1436034d")
    assert path.read_bytes() == b"RLKV" + struct.pack("<II", 1, zlib.crc32(name.encode() + b"abcd")) + b"abcd"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (store.folder, path)] == [0o700, 0o600]


def test_a_folder_that_cannot_be_used_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="choose another --cache-dir"):
        DiskStore(tmp_path / "file", 1)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(InputError, match="belongs to another user"):
        DiskStore(tmp_path, 1)


def test_a_full_disk_gets_one_warning_and_leaves_no_part(paths, tmp_path, monkeypatch, capsys):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    save(paths["llama"], tmp_path, CHAT[:200], OTHER[:200])
    assert capsys.readouterr().err.count("No space left") == 1 and not files(tmp_path)


def test_a_server_saves_while_idle_and_resumes_after_sleeping(paths, tmp_path):
    with serving(paths["llama"], context=512, engine={"cache_dir": str(tmp_path)}) as served:
        served.post("/completion", prompt=CHAT[:400], n_predict=1).raise_for_status()
        wait_until(lambda: len(files(tmp_path)) == 6)
        served.service.model.driver.close()
        served.service.worker.asleep = True
        assert served.post("/completion", prompt=CHAT[:400], n_predict=1).json()["timings"]["cache_n"] == 384
