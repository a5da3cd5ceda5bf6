"""Presents tensors that a checkpoint stores in pieces as single tensors, read on demand."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.errors import ModelError
from ringlet.quant.bits import pack, unpack

ONE_EXPERT = re.compile(r"(.*\.experts)\.[0-9]+(\..*)")
CODES, SCALES = "_blocks", "_scales"  # suffixes of the two tensors of an MXFP4 matrix
_BACKBONE = "embed_tokens", "layers", "norm", "embeddings", "encoder", "pooler", "emb_ln", "final_norm"


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    shards: tuple["LazyTensor", ...] = ()


def language_model_name(stored: str) -> str:
    """Return a tensor's name in a text-only causal model. A multimodal or headless one nests it."""
    name = stored.removeprefix("language_model.").replace("backbone.", "model.", 1)
    name = re.sub(r"model\.(language|text)_model\.", "model.", name, count=1).replace("model.mtp.", "mtp.", 1)
    name = re.sub(r"^(?:ro)?berta?\.", "model.", name)
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return f"model.{name}" if name.split(".")[0] in _BACKBONE else name


def stack_experts(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Stack `experts.0.X`, `experts.1.X`, ... into one tensor, `experts.X`."""
    joined, counts = dict(tensors), dict[tuple[str, str], int]()
    for match in filter(None, map(ONE_EXPERT.fullmatch, tensors)):
        counts[match[1], match[2]] = counts.get((match[1], match[2]), 0) + 1
    for (before, after), number in counts.items():
        names = [f"{before}.{expert}{after}" for expert in range(number)]
        for name in names:
            if name not in tensors or tensors[name].shape != tensors[names[0]].shape:
                raise _damaged(name)
        experts = [joined.pop(name) for name in names]
        joined[before + after] = LazyTensor((number, *experts[0].shape), partial(_read_stack, experts))
    return joined


def untranspose_experts(tensors: Mapping[str, LazyTensor], width: int) -> dict[str, LazyTensor]:
    """Put the inputs last in fused experts that have them first, as those of Qwen3-VL are published."""
    turned = dict(tensors)
    for name, gate_up in tensors.items():
        if name.endswith("experts.gate_up_proj") and gate_up.shape[-1] != width:
            for each in {name, name.replace("gate_up", "down")} & tensors.keys():
                shape = tensors[each].shape
                turned[each] = LazyTensor(
                    (*shape[:-2], *shape[:-3:-1]), partial(_read_transposed, tensors[each])
                )
    return turned


def join_shards(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Join the rows of `X.shard_0.weight`, `X.shard_1.weight`, ... into `X.weight`."""
    joined = dict(tensors)
    for stem in [
        name.removesuffix(".shard_0.weight") for name in tensors if name.endswith(".shard_0.weight")
    ]:
        names = takewhile(joined.__contains__, (f"{stem}.shard_{number}.weight" for number in count()))
        shards = tuple(map(joined.pop, names))
        if any(len(x.shape) != 2 or x.shape[1] != shards[0].shape[1] for x in shards):
            raise _damaged(f"a shard of {stem}")
        shape = sum(x.shape[0] for x in shards), shards[0].shape[1]
        joined[f"{stem}.weight"] = LazyTensor(shape, partial(_read_joined, shards, 0), shards)
    return joined


def join_mtp_inputs(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Join an MTP block's two input matrices into the one that other checkpoints have."""
    joined, names = dict(tensors), ["mtp.fc_embedding.weight", "mtp.fc_hidden.weight"]
    if all(name in tensors for name in names):
        first, last = pair = [joined.pop(name) for name in names]
        if first.shape != last.shape or len(first.shape) != 2:
            raise _damaged(names[1])
        joined["mtp.fc.weight"] = LazyTensor(
            (first.shape[0], 2 * first.shape[1]), partial(_read_joined, pair, 1)
        )
    return joined


def join_mxfp4(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Merge each `X_scales` into `X_blocks`, giving rows in GGUF's MXFP4 layout (17 bytes per 32 weights)."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if name.endswith(CODES):
            scales = joined.pop(other := name.removesuffix(CODES) + SCALES, None)
            if scales is None or not scales.shape or codes.shape != (*scales.shape, 16):
                raise _damaged(other)
            *rows, blocks = scales.shape
            joined[name] = LazyTensor((*rows, 17 * blocks), partial(_read_mxfp4, codes, scales))
    return joined


def _read_stack(experts: Sequence[LazyTensor]) -> Tensor:
    return torch.stack([expert.read() for expert in experts])


def _read_transposed(tensor: LazyTensor) -> Tensor:
    return tensor.read().mT.contiguous()


def _read_joined(parts: Sequence[LazyTensor], axis: int) -> Tensor:
    return torch.cat([part.read() for part in parts], axis)


def _read_mxfp4(codes: LazyTensor, scales: LazyTensor) -> Tensor:
    """Repack the nibbles: a byte holds codes 2i and 2i + 1 in the checkpoint, but i and i + 16 in GGUF."""
    return torch.cat([scales.read()[..., None], pack(unpack(codes.read(), 4), 4, run=16)], -1).flatten(-2)


def _damaged(name: str) -> ModelError:
    return ModelError(f"The checkpoint lacks {name}, or has it in a wrong shape; download it again.")
