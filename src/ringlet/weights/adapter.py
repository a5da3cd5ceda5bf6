"""A LoRA adapter as llama.cpp's converter writes it: `NAME.lora_a` and `NAME.lora_b` for a model's `NAME`."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ringlet.errors import InputError, ModelError
from ringlet.quant import TYPES, Packed
from ringlet.weights.file import WeightFile
from ringlet.weights.rotation import EMBEDDING

AdapterScales = str | os.PathLike[str] | Mapping[Any, float]  # one path at a scale of 1, or scales by path

RANK_STEP = 16  # Ranks are padded with zeros to the narrowest tile of a matrix core.


class Adapter:
    def __init__(self, path: str | os.PathLike[str], scale: float = 1.0) -> None:
        if not (isinstance(scale, Real) and math.isfinite(scale)):
            raise InputError(f"An adapter's scale cannot be {scale!r}; give a finite number.")
        self._file: WeightFile = WeightFile(path)
        self._scale: float = float(scale)
        self.path: Path = self._file.path
        keys, shapes = self._file.metadata, self._file.shapes
        if (keys.text("general.type", "model"), keys.text("adapter.type", "")) != ("adapter", "lora"):
            raise ModelError(f"{self.path} is not a LoRA adapter; make one with convert_lora_to_gguf.py.")
        if "adapter.alora.invocation_tokens" in keys:
            raise self.refusal("is an activated LoRA, which starts in mid-prompt", "use a plain one")
        self._alpha: float = keys.number("adapter.lora.alpha", 0.0)
        for name in shapes:
            target, _, factor = name.rpartition(".")
            if factor not in ("lora_a", "lora_b"):
                raise self.refusal(
                    f"has the tensor {name!r}, which is no factor of a LoRA", "use a plain one"
                )
            if not {f"{target}.lora_a", f"{target}.lora_b"} <= shapes.keys():
                raise self.refusal(f"has {name!r} without its other factor", "convert it again")
        self.targets: set[str] = {name.rpartition(".")[0] for name in shapes}
        if not self.targets:
            raise self.refusal("has no tensors", "convert it again")
        self._factors: dict[str, tuple[Packed, Packed]] = {}

    def check_suits(self, model: WeightFile) -> None:
        if self._file.architecture != model.architecture:
            raise self.refusal(f"is for {self._file.architecture!r} models, not {model.architecture!r}")
        if EMBEDDING in self.targets and model.rotation(EMBEDDING):
            raise self.refusal(f"changes {EMBEDDING}, which the model has rotated", "use an unrotated model")

    def factors(self, target: str, rows: int, width: int) -> tuple[Packed, Packed]:
        """Return LoRA's A, with the scale in it, and B. An embedding's A has a row for each token."""
        shapes = [self._file.shapes[f"{target}.lora_{factor}"] for factor in "ab"]
        rank, is_table = shapes[1][-1], target == EMBEDDING
        if shapes != ([(rows, rank), (width, rank)] if is_table else [(rank, width), (rows, rank)]):
            raise self.refusal(f"has factors {shapes[0]} and {shapes[1]} for {target} of {(rows, width)}")
        if target not in self._factors:
            a, b = (self._file.packed(f"{target}.lora_{factor}").dequantize() for factor in "ab")
            with np.errstate(all="ignore"):
                a = a * (self._scale * (self._alpha / rank if self._alpha else 1))
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise self.refusal(
                    f"gives {target} values that are not finite", "lower its scale, or retrain it"
                )
            self._factors[target] = _as_f32(_padded(a) if is_table else _padded(a.T).T), _as_f32(_padded(b))
        return self._factors[target]

    def refusal(
        self, cause: str, remedy: str = "use an adapter that was trained on this model"
    ) -> ModelError:
        return ModelError(f"The adapter {self.path} {cause}; {remedy}.")


def open_adapters(lora: AdapterScales | None) -> list[Adapter]:
    scales = {} if lora is None else {lora: 1.0} if isinstance(lora, str | os.PathLike) else lora
    if not (isinstance(scales, Mapping) and all(isinstance(path, str | os.PathLike) for path in scales)):
        raise InputError(f"lora cannot be {lora!r}; give a path, or a dict of paths and their scales.")
    return [Adapter(path, scale) for path, scale in scales.items()]


def _padded(factor: np.ndarray) -> np.ndarray:
    return np.pad(factor, ((0, 0), (0, -factor.shape[1] % RANK_STEP)))


def _as_f32(values: np.ndarray) -> Packed:
    return Packed(TYPES["F32"], np.ascontiguousarray(values).view(np.uint8))
