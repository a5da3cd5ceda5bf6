"""Opens the LoRA adapters that a user names: GGUF files, and PEFT's folders."""

import os
from collections.abc import Mapping

from ringlet.convert.files import ADAPTER_CONFIG, ADAPTER_FILES
from ringlet.errors import InputError
from ringlet.hub.locate import local_path
from ringlet.weights import Adapter, AdapterScales, BaseAdapter


def open_adapters(lora: AdapterScales | None) -> list[BaseAdapter]:
    scales = {} if lora is None else {lora: 1.0} if isinstance(lora, str | os.PathLike) else lora
    if not (isinstance(scales, Mapping) and all(isinstance(path, str | os.PathLike) for path in scales)):
        raise InputError(f"lora cannot be {lora!r}; give a path, or a dict of paths and their scales.")
    return [_open(name, scale) for name, scale in scales.items()]


def _open(name: str | os.PathLike[str], scale: float) -> BaseAdapter:
    path = local_path(name)
    if path.is_dir() or path.suffix == ".safetensors" or path.name in (ADAPTER_CONFIG, *ADAPTER_FILES):
        from ringlet.convert.adapter import PeftAdapter

        return PeftAdapter(path, scale)
    return Adapter(path, scale)
