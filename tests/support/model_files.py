"""Tiny GGUF models that regenerate from seeds, and the design's two measures of "close enough"."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmarks import synth_gguf
from ringlet.convert import convert
from ringlet.device import CPU
from ringlet.engine import Engine
from ringlet.gguf import GGUFFile, PendingTensor, write_gguf
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model

# Longer than one 64-token chunk of the delta rule.
PROMPT = np.random.RandomState(0).randint(256, size=80).tolist()

FLOAT_TOLERANCE = 0.005  # of `relative_error`
PACKED_TOLERANCE = 0.01  # of `mean_kl`


@dataclass(frozen=True)
class Converted:
    """A tiny `transformers` checkpoint, through our converter."""

    checkpoint: str
    type: str = "F32"
    rotate: int | None = None

    def __str__(self) -> str:
        return f"{self.checkpoint}-{self.type}" + ("-rotated" if self.rotate else "")

    def write(self, folder: Path) -> Path:
        source = save_checkpoint(tiny_model(self.checkpoint), folder / self.checkpoint)
        convert(source, folder / f"{self}.gguf", type=self.type, rotate=self.rotate)
        return folder / f"{self}.gguf"


@dataclass(frozen=True)
class Synthetic:
    """Random blocks, which reach the types that we cannot quantize to."""

    shape: str
    type: str
    rotate: int = 0

    def __str__(self) -> str:
        return f"{self.shape}-{self.type}" + ("-rotated" if self.rotate else "")

    def write(self, folder: Path) -> Path:
        synth_gguf.write(
            folder / f"{self}.gguf", synth_gguf.SHAPES[self.shape], self.type, self.rotate, seed=0
        )
        return folder / f"{self}.gguf"


def tensors_of(path: Path) -> dict[str, Tensor]:
    file = WeightFile(path)
    return {name: file.packed(name).dequantize().view(shape).clone() for name, shape in file.shapes.items()}


def write_floats(path: Path, metadata: Mapping, tensors: Mapping[str, Tensor]) -> Path:
    pending = [
        PendingTensor(name, tuple(x.shape), 0, x.nbytes, [x.contiguous().numpy()])
        for name, x in tensors.items()
    ]
    write_gguf(path, metadata, pending)
    return path


def reference_logits(path: Path, ids: list[int] = PROMPT, *, context: int = 128) -> Tensor:
    """By PyTorch's ops, so nothing is compiled."""
    return Engine(WeightFile(path), CPU, context=context).logits(ids)


def rewritten(source: Path, target: Path, changes: dict, extra=()) -> Path:
    """A copy with other metadata, where None removes a key, and with `extra` tensors."""
    file = GGUFFile(source)
    metadata = {key: value for key, value in {**file.metadata, **changes}.items() if value is not None}
    tensors = [
        PendingTensor(t.name, t.shape, t.type_id, t.span, [file.data(t.name)]) for t in file.tensors.values()
    ]
    write_gguf(target, metadata, [*tensors, *extra])
    return target


FLOAT_FILES = [
    Converted(name, rotate=block)
    for name in ("llama", "llama-tied", "llama3", "qwen35", "qwen35-tied")
    for block in (None, 64)
]
DENSE_FILES = [
    *map(Converted, ["llama-biased", "llama-linear", "llama-yarn", "mistral", "qwen2", "qwen3"]),
    *map(Converted, ["gemma3", "gemma3-capped", "phi3", "phi3-long"]),
]
MIXTURE_FILES = [*map(Converted, ["mixtral", "qwen3moe", "qwen35moe", "gpt-oss"])]
PACKED_MIXTURE = Synthetic("qwen35moe-tiny", "Q4_K_M")
PACKED_FILES = [
    Converted("llama3", "Q4_0"),
    Converted("llama-tied", "Q4_0", rotate=32),
    Converted("qwen35", "Q8_0", rotate=64),
    Synthetic("llama-tiny", "Q8_0"),
    Synthetic("llama-tiny", "Q4_0"),
    Synthetic("llama-tiny", "Q4_K_M"),
    Synthetic("llama-tiny", "Q2_0", rotate=128),
    Synthetic("qwen35-tiny", "Q4_K_M"),
    Synthetic("qwen35-tiny", "Q2_0", rotate=256),
]


def relative_error(reference: Tensor, logits: Tensor) -> float:
    """Of the worst row, so that one wrong position cannot hide among the others."""
    return float(((logits - reference).norm(dim=-1) / reference.norm(dim=-1)).max())


def mean_kl(reference: Tensor, logits: Tensor) -> float:
    """KL(reference ‖ logits) in nats, averaged over the rows."""
    p, q = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())
