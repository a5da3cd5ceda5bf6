"""Tiny GGUF models made from seeds, and two measures of the distance between logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import synth_gguf
from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import convert
from ringlet.gguf import GGUFFile, PendingTensor, write_gguf
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model
from tests.support.engines import logits_of, new_engine
from tests.support.shared import shared_copy

# The prompt is longer than one 64-token chunk of the delta rule.
PROMPT = np.random.RandomState(0).randint(256, size=80).tolist()

# This limits `relative_error` on float files. A packed file has a limit on `mean_kl` in each test that
# runs it, at two to three times the measured value, and `mutations.py` shows that the limit can be broken.
FLOAT_TOLERANCE = 0.005

# With plain random weights, a hybrid's recurrent and feed-forward layers drown out its attention, whose
# scores are too flat for position to matter. These factors make every part move the logits. The router's
# factor also lessens the cost of a near tie between the last expert chosen and the next.
HYBRID_FACTORS = {
    "attn_q_norm.weight": 1.5,
    "attn_k_norm.weight": 1.5,
    "ssm_norm.weight": 0.1,
    "post_attention_norm.weight": 0.3,
    "ffn_gate_inp.weight": 4.0,
}
HYBRID_ROPE_BASE = 20.0  # With this base, every RoPE pair turns noticeably within a short prompt.

Edits = Mapping[str, Callable[[np.ndarray], object]]


@dataclass(frozen=True)
class Converted:
    """A tiny `transformers` checkpoint, converted to GGUF by Ringlet."""

    checkpoint: str
    type: str = "F32"
    rotate: int | None = None

    def __str__(self) -> str:
        return f"{self.checkpoint}-{self.type}" + ("-rotated" if self.rotate else "")

    def write(self, folder: Path) -> Path:
        def write(path: Path) -> None:
            source = save_checkpoint(tiny_model(self.checkpoint), path.parent / self.checkpoint)
            convert(source, path, type=self.type, rotate=self.rotate)

        return shared_copy(repr(self), folder / f"{self}.gguf", write)


@dataclass(frozen=True)
class Synthetic:
    """A model of random blocks, which can have the types that Ringlet cannot quantize to."""

    shape: str
    type: str
    rotate: int = 0
    balanced: bool = True

    def __str__(self) -> str:
        return f"{self.shape}-{self.type}" + "-rotated" * bool(self.rotate) + "-raw" * (not self.balanced)

    def write(self, folder: Path) -> Path:
        path, shape = folder / f"{self}.gguf", synth_gguf.SHAPES[self.shape]
        return write_synthetic(path, shape, self.type, self.rotate, balanced=self.balanced)


def write_synthetic(path: Path, shape: synth_gguf.Shape, type: str, rotate: int, *, balanced=True) -> Path:
    """Write a model of random blocks. A `balanced` hybrid is rescaled by `HYBRID_FACTORS`."""
    synth_gguf.write(path, shape, type, rotate, seed=0)
    if balanced and shape.delta_v_heads:
        edits = {ending: partial(_scale, factor) for ending, factor in HYBRID_FACTORS.items()}
        changes = {f"{shape.arch}.rope.freq_base": HYBRID_ROPE_BASE}
        rewritten(path, path.with_suffix(".balanced"), changes, edits=edits).replace(path)
    return path


def _scale(factor: float, data: np.ndarray) -> None:
    data.view(np.float32)[:] *= factor


def tensors_of(path: Path) -> dict[str, Tensor]:
    file = WeightFile(path)
    return {
        name: torch.tensor(file.packed(name).dequantize()).view(shape) for name, shape in file.shapes.items()
    }


def write_floats(path: Path, metadata: Mapping, tensors: Mapping[str, Tensor]) -> Path:
    pending = [
        PendingTensor(name, tuple(x.shape), 0, x.nbytes, [x.contiguous().numpy()])
        for name, x in tensors.items()
    ]
    write_gguf(path, metadata, pending)
    return path


def reference_logits(path: Path, ids: list[int] = PROMPT, *, context: int = 128) -> Tensor:
    """Run the model on the PyTorch reference ops, so that no kernel is compiled."""
    return logits_of(new_engine(WeightFile(path), REFERENCE, context=context), ids)


def rewritten(source: Path, target: Path, changes: dict, extra=(), *, edits: Edits | None = None) -> Path:
    """Copy a file with other metadata, where None removes a key, and with `extra` tensors.

    Each of `edits` changes in place the bytes of the tensors whose names end with its key.
    """
    file, tensors = GGUFFile(source), []
    metadata = {key: value for key, value in {**file.metadata, **changes}.items() if value is not None}
    for t in file.tensors.values():
        data = file.data(t.name).copy()
        for ending, edit in (edits or {}).items():
            if t.name.endswith(ending):
                edit(data)
        tensors.append(PendingTensor(t.name, t.shape, t.type_id, t.span, [data]))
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
# These are checked in files from llama.cpp's converter too.
FAMILIES = [
    *["gemma4", "gemma4-moe", "gemma4-small", "glm4moe", "glm4moe-air", "granite", "granitemoe"],
    *["granitemoe-shared", "mistral3", "muse-glimmer", "qwen3next", "qwen4exp", "smollm3"],
    *["lfm2", "lfm2moe", "nemotron_h", "nemotron_h_moe", "nemotron_h_moe-latent", "granitehybrid"],
    *["granitehybrid-moe", "deepseek2-glm", "deepseek2-v3", "deepseek2-lite"],
]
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
RAW_TERNARY = Synthetic("qwen35-tiny", "Q2_0", rotate=256, balanced=False)


def relative_error(reference: Tensor, logits: Tensor) -> float:
    """Return the relative L2 error of the worst row, so that one wrong position cannot hide."""
    return float(((logits - reference).norm(dim=-1) / reference.norm(dim=-1)).max())


def mean_kl(reference: Tensor, logits: Tensor) -> float:
    """Return KL(reference ‖ logits) in nats, averaged over the rows."""
    p, q = reference.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())
