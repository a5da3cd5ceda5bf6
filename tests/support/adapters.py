"""Random LoRA adapters for the tiny models, as llama.cpp's converter lays them out."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ringlet.weights import WeightFile
from tests.support.model_files import write_floats

TABLE = "token_embd.weight"


@dataclass(frozen=True)
class Lora:
    """Of every matrix, and of the embedding if `table`."""

    rank: int = 4
    alpha: float = 8.0
    table: bool = False

    def factors(self, model: Path) -> dict[str, Tensor]:
        factors = {}
        for name, shape in WeightFile(model).shapes.items():
            if len(shape) == 2 and "conv1d" not in name and (self.table or name != TABLE):
                rows, width = shape
                shapes = [(rows, self.rank), (width, self.rank)]
                for kind, size in zip(
                    "ab", shapes if name == TABLE else [(self.rank, width), shapes[0]], strict=True
                ):
                    rng = np.random.RandomState(zlib.crc32(f"{name}{kind}{self.rank}".encode()))
                    factors[f"{name}.lora_{kind}"] = torch.from_numpy(
                        0.06 * rng.standard_normal(size)
                    ).float()
        return factors

    def keys(self, model: Path) -> dict:
        return {
            "general.architecture": WeightFile(model).architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": self.alpha,
        }

    def write(self, model: Path) -> Path:
        return write_floats(model.with_name(f"lora-{self.rank}.gguf"), self.keys(model), self.factors(model))
