"""LoRA adapters: what every format shares, and the GGUF format that llama.cpp's converter writes."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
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


class BaseAdapter(ABC):
    targets: set[str]  # the GGUF names of the matrices that it changes

    def __init__(self, path: str | os.PathLike[str], scale: float) -> None:
        if not (isinstance(scale, Real) and math.isfinite(scale)):
            raise InputError(f"An adapter's scale cannot be {scale!r}; give a finite number.")
        self.path: Path = Path(path)
        self.scale: float = float(scale)  # for requests that choose none
        self._factors: dict[str, tuple[Packed, Packed]] = {}

    def check_suits(self, model: WeightFile) -> None:
        if EMBEDDING in self.targets and model.rotation(EMBEDDING):
            raise self.refusal(f"changes {EMBEDDING}, which the model has rotated", "use an unrotated model")

    def factors(self, target: str, rows: int, width: int) -> tuple[Packed, Packed]:
        """Return LoRA's A and B, without `scale`. An embedding's A has a row for each token."""
        shapes = self._shapes(target)
        rank, is_table = shapes[1][-1], target == EMBEDDING
        if shapes != ([(rows, rank), (width, rank)] if is_table else [(rank, width), (rows, rank)]):
            raise self.refusal(f"has factors {shapes[0]} and {shapes[1]} for {target} of {(rows, width)}")
        if target not in self._factors:
            with np.errstate(all="ignore"):
                a, b = self._read(target)
                is_finite = np.isfinite(a * self.scale).all() and np.isfinite(b).all()
            if not is_finite:
                raise self.refusal(
                    f"gives {target} values that are not finite", "lower its scale, or retrain it"
                )
            self._factors[target] = _as_f32(_padded(a) if is_table else _padded(a.T).T), _as_f32(_padded(b))
        return self._factors[target]

    def digest(self) -> str:
        """Hash the factors that a model has read."""
        digest = hashlib.sha256()
        for target, factors in sorted(self._factors.items()):
            digest.update(target.encode())
            for factor in factors:
                digest.update(np.asarray(factor.blocks).data)
        return digest.hexdigest()

    def refusal(
        self, cause: str, remedy: str = "use an adapter that was trained on this model"
    ) -> ModelError:
        return ModelError(f"The adapter {self.path} {cause}; {remedy}.")

    @abstractmethod
    def _shapes(self, target: str) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def _read(self, target: str) -> tuple[np.ndarray, np.ndarray]:
        """Return A, with the adapter's own scaling in it, and B, both in fp32."""


class Adapter(BaseAdapter):
    """A GGUF file with `NAME.lora_a` and `NAME.lora_b` for a model's `NAME`."""

    def __init__(self, path: str | os.PathLike[str], scale: float = 1.0) -> None:
        super().__init__(path, scale)
        self._file: WeightFile = WeightFile(path)
        keys, shapes = self._file.metadata, self._file.shapes
        if (keys.text("general.type", "model"), keys.text("adapter.type", "")) != ("adapter", "lora"):
            raise ModelError(f"{self.path} is not a LoRA adapter; name a GGUF adapter or a PEFT folder.")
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
        self.targets = {name.rpartition(".")[0] for name in shapes}
        if not self.targets:
            raise self.refusal("has no tensors", "convert it again")

    def check_suits(self, model: WeightFile) -> None:
        if self._file.architecture != model.architecture:
            raise self.refusal(f"is for {self._file.architecture!r} models, not {model.architecture!r}")
        super().check_suits(model)

    def _shapes(self, target: str) -> list[tuple[int, ...]]:
        return [self._file.shapes[f"{target}.lora_{factor}"] for factor in "ab"]

    def _read(self, target: str) -> tuple[np.ndarray, np.ndarray]:
        a, b = (self._file.packed(f"{target}.lora_{factor}").dequantize() for factor in "ab")
        return a * (self._alpha / b.shape[1] if self._alpha else 1), b


def _padded(factor: np.ndarray) -> np.ndarray:
    return np.pad(factor, ((0, 0), (0, -factor.shape[1] % RANK_STEP)))


def _as_f32(values: np.ndarray) -> Packed:
    return Packed(TYPES["F32"], np.ascontiguousarray(values).view(np.uint8))
