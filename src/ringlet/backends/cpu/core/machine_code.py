"""Loads kernels as machine code: from the cache on disk or, the first time, from the compiler."""

import os
import sys
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding

from ringlet.backends.cpu.core.isa import FEATURES, PROCESSOR
from ringlet.backends.cpu.core.kernel import Variant
from ringlet.disk_cache import cache_folder, read_entry, write_entry
from ringlet.progress import note, progress_if_slow

_addresses: dict[Variant, int] = {}
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_new_lock)  # The thread that held it may not be in the child.


def entry_points(variants: Iterable[Variant]) -> list[int]:
    """Return the address of `void(int64 task, float *scratch, int64 *packed)` for each variant."""
    variants = list(variants)
    if missing := [variant for variant in dict.fromkeys(variants) if variant not in _addresses]:
        with _lock:
            if absent := [x for x in missing if x not in _addresses and not os.access(_path(x), os.R_OK)]:
                _compile(absent)
            for variant in missing:
                _load(variant)
    return [_addresses[variant] for variant in variants]


def _compile(variants: list[Variant]) -> None:
    from ringlet.backends.cpu.core.compile_workers import own_share

    # The workers could not hand their code over without the cache.
    in_turn = own_share(variants, object_code) if os.access(_path(variants[0]).parent, os.W_OK) else variants
    for variant in progress_if_slow("Compiling kernels, once for this model and CPU", in_turn, len(variants)):
        _load(variant)


def _path(variant: Variant) -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return (Path(chosen, "ringlet") if chosen else cache_folder()) / "kernels" / variant.symbol


def object_code(variant: Variant) -> bytes:
    if (code := read_entry(path := _path(variant))) is None:
        from ringlet.backends.cpu.compiler.entry import compile_object

        code = compile_object(variant, target_machine())
        try:
            write_entry(path, code)
        except OSError as error:
            _note_unsaved(error.strerror)
    return code


@cache
def _note_unsaved(cause: str) -> None:
    note(f"Compiled kernels cannot be saved ({cause}), so each start compiles; set NUMBA_CACHE_DIR.")


def target_machine() -> Any:
    """Describe the host to LLVM, with the options for code that is loaded at any address, as Numba does."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "pic" if "ppc" in target.name else "default"
    return target.create_target_machine(PROCESSOR, FEATURES, 3, relocation, "jitdefault", jit=True)


@cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())


def _load(variant: Variant) -> None:
    if variant not in _addresses:
        _engine().add_object_file(binding.ObjectFileRef.from_data(object_code(variant)))
        _engine().finalize_object()
        _addresses[variant] = int(_engine().get_function_address(variant.symbol))
