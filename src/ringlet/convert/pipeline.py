"""Validates a checkpoint, then reads, transforms, rotates, quantizes and writes one tensor at a time."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ringlet.convert import (
    bert,
    deepseek2,
    gemma3,
    gemma4,
    glm4moe,
    gpt_oss,
    granite,
    granite_hybrid,
    lfm2,
    llama,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen,
    qwen4exp,
    qwen35,
)
from ringlet.convert.chat_keys import sampling_keys, template_keys
from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.file_types import FILE_TYPES
from ringlet.convert.files import CONFIG, projector_path
from ringlet.convert.mixes import choose_types
from ringlet.convert.pooling import rerank_keys, with_pooling
from ringlet.convert.recipe import Recipe, Source
from ringlet.convert.rotation import rotation_keys
from ringlet.convert.tokenizer import tokenizer_keys
from ringlet.convert.vision import PROJECTOR_RECIPES
from ringlet.errors import InputError, ModelError
from ringlet.gguf import Metadata, PendingTensor, write_gguf
from ringlet.progress import note, progress
from ringlet.quant import TYPES, WeightType
from ringlet.quant.quantizers import quantize
from ringlet.weights import Rotation
from ringlet.weights.rotation import EMBEDDING, OUTPUT, read_rotations

# Keyed by `model_type` in config.json.
RECIPES: dict[str, Callable[[Metadata], Recipe]] = {
    "bert": bert.bert,
    "deepseek_v2": deepseek2.v2,
    "deepseek_v3": deepseek2.recipe,
    "gemma3": gemma3.recipe,
    "gemma3_text": gemma3.recipe,
    "gemma4": gemma4.recipe,
    "gemma4_text": gemma4.recipe,
    "gemma4_unified": gemma4.recipe,
    "gemma4_unified_text": gemma4.recipe,
    "glm4_moe": glm4moe.recipe,
    "glm4_moe_lite": deepseek2.recipe,
    "gpt_oss": gpt_oss.recipe,
    "granite": granite.recipe,
    "granitemoe": granite.with_experts,
    "granitemoehybrid": granite_hybrid.recipe,
    "granitemoeshared": granite.with_experts,
    "lfm2": lfm2.recipe,
    "lfm2_moe": lfm2.with_experts,
    "llama": llama.recipe,
    "ministral3": llama.ministral3,
    "mistral": llama.recipe,
    "mixtral": llama.mixtral,
    "modernbert": bert.modern,
    "muse_glimmer": muse_glimmer.recipe,
    "muse_glimmer_text": muse_glimmer.recipe,
    "nemotron_h": nemotron_h.recipe,
    "nomic_bert": bert.nomic,
    "phi3": phi3.recipe,
    "qwen2": qwen.qwen2,
    "qwen2_5_vl": qwen.qwen2vl,
    "qwen2_5_vl_text": qwen.qwen2vl,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen35.recipe,
    "qwen3_5_moe": qwen35.with_experts,
    "qwen3_5_moe_text": qwen35.with_experts,
    "qwen3_5_text": qwen35.recipe,
    "qwen3_moe": qwen.qwen3moe,
    "qwen3_next": qwen35.qwen3next,
    "qwen3_vl": qwen.qwen3vl,
    "qwen3_vl_moe": qwen.qwen3vlmoe,
    "qwen3_vl_moe_text": qwen.qwen3vlmoe,
    "qwen3_vl_text": qwen.qwen3vl,
    "qwen4_exp": qwen4exp.recipe,
    "qwen4_exp_text": qwen4exp.recipe,
    "roberta": bert.roberta,
    "smollm3": llama.smollm3,
    "xlm-roberta": bert.roberta,
}

CHUNK_WEIGHTS = 1 << 20  # weights converted to fp32 at a time


def convert(source: Path, out: Path, *, type: str, rotate: int | None = None) -> None:
    """Convert the checkpoint folder `source` to the GGUF file `out`. `rotate` is the Hadamard block size.

    A vision encoder goes to `projector_path(out)`.
    """
    if type not in FILE_TYPES:
        raise InputError(f"Ringlet cannot convert to {type}; choose one of {', '.join(FILE_TYPES)}.")
    checkpoint = Checkpoint(source)
    recipe = _with_mtp_block(checkpoint, with_pooling(checkpoint, _recipe(checkpoint)))
    recipe = _with_stored_keys(checkpoint, recipe)
    sources = _checked_sources(checkpoint, recipe)
    shapes = {name: origin.shape for name, origin in sources.items()}
    metadata = _metadata(checkpoint, recipe, type)
    if rotate is not None:
        metadata |= rotation_keys({n: x for n, x in shapes.items() if n not in recipe.mtp_block}, rotate)
    rotations = read_rotations(Metadata(metadata), shapes)
    _convert_projector(checkpoint, projector_path(out), type)  # It comes first, so `out` is never without it.
    _write(checkpoint, replace(recipe, sources=sources), out, type, metadata, rotations)


def _convert_projector(checkpoint: Checkpoint, out: Path, type: str) -> None:
    """Write the vision encoder, if there is one. With fewer bits than Q8_0 has, it would lose too much."""
    config, type = checkpoint.json(CONFIG), type if type in ("F32", "F16", "BF16") else "Q8_0"
    if not config.get("vision_config"):
        return
    try:
        if (model_type := str(config.get("model_type"))) not in PROJECTOR_RECIPES:
            raise ModelError(f"Ringlet cannot convert the vision encoder of {model_type!r}.")
        recipe = PROJECTOR_RECIPES[model_type](checkpoint)
        _check_shapes(checkpoint, recipe.sources.values())
    except ModelError as error:
        return note(f"The model will not see pictures. {error}")
    _write(checkpoint, recipe, out, type, _header(recipe, type, "mmproj") | _keys(recipe), {})


def _write(
    checkpoint: Checkpoint,
    recipe: Recipe,
    out: Path,
    type: str,
    metadata: dict[str, Any],
    rotations: Mapping[str, Rotation],
) -> None:
    sources, types = recipe.sources, choose_types(recipe.sources, recipe, type)
    with progress(f"Converting to {type}", sum(math.prod(x.shape) for x in sources.values())) as advance:
        tensors = [
            _pending(name, tuple(tensor.shape), TYPES["F32"], iter([tensor.float().numpy()]))
            for name, tensor in recipe.computed.items()
        ]
        for name, origin in sources.items():
            chunks = _chunks(checkpoint, origin, rotations.get(name), types[name], advance)
            tensors.append(_pending(name, origin.shape, types[name], chunks))
        write_gguf(out, metadata, tensors)


def _recipe(checkpoint: Checkpoint) -> Recipe:
    model_type = checkpoint.config.text("model_type")
    if model_type not in RECIPES:
        raise ModelError(
            f"Ringlet cannot convert the architecture {model_type!r}; use one of {', '.join(RECIPES)}."
        )
    return RECIPES[model_type](checkpoint.config)


def _with_mtp_block(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    """Append the multi-token prediction (MTP) block as the last layer, if the checkpoint has all of it."""
    names = checkpoint.shapes
    found = [origin.resolve(names).name in names for origin in recipe.mtp_block.values()]
    if not (found and all(found)):
        if any(found):
            note("The checkpoint has only part of its MTP block, so that is left out.")
        return recipe
    keys = {
        "block_count": recipe.hyperparameters["block_count"] + 1,
        "nextn_predict_layers": 1,
    } | recipe.mtp_keys
    return replace(
        recipe, hyperparameters=recipe.hyperparameters | keys, sources=recipe.sources | recipe.mtp_block
    )


def _with_stored_keys(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    if missing := [name for name in recipe.stored_keys.values() if name not in checkpoint.shapes]:
        raise ModelError(f"{checkpoint.folder} lacks {missing[0]}; download the checkpoint again.")
    keys = {
        key: checkpoint.tensor(name).long().numpy().view("u8") for key, name in recipe.stored_keys.items()
    }
    return replace(recipe, hyperparameters=recipe.hyperparameters | keys)


def _checked_sources(checkpoint: Checkpoint, recipe: Recipe) -> dict[str, Source]:
    """Return the recipe's tensors without a tied output. Raise if one is missing or misshapen."""
    sources = {name: origin.resolve(checkpoint.shapes) for name, origin in recipe.sources.items()}
    _check_unused(
        checkpoint, recipe, {origin.name for origin in sources.values()} | {*recipe.stored_keys.values()}
    )
    if OUTPUT in sources and _is_tied(checkpoint, sources[EMBEDDING].name, sources[OUTPUT].name):
        output = sources.pop(OUTPUT)
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        sources[EMBEDDING] = replace(sources[EMBEDDING], alternative=output).resolve(checkpoint.shapes)
    _check_shapes(checkpoint, sources.values())
    return sources


def _check_shapes(checkpoint: Checkpoint, sources: Iterable[Source]) -> None:
    for origin in sources:
        shape, wanted = checkpoint.shapes.get(origin.name), origin.stored_shape or origin.shape
        if shape is None or _squeezed(shape) != _squeezed(wanted):
            raise ModelError(
                f"{checkpoint.folder} should have {origin.name} of shape {wanted}, by its config.json, "
                f"but has {shape or 'none'}; download the checkpoint again."
            )


def _check_unused(checkpoint: Checkpoint, recipe: Recipe, used: set[str]) -> None:
    """Leave out other heads and surplus layers, as `transformers` does. Refuse a stray part of a layer."""
    skipped = "*.rotary_emb.*", *recipe.skipped
    unused = [x for x in checkpoint.shapes if x not in used and not any(fnmatchcase(x, y) for y in skipped)]
    layers = tuple({found[0] for name in used if (found := re.match(r"model\.layers\.[0-9]+\.", name))})
    if stray := [name for name in unused if name.startswith(layers)]:
        raise ModelError(
            f"{checkpoint.folder} has the tensor {stray[0]}, for which its config.json gives a "
            f"{recipe.architecture} no place; correct the config, or use a model without it."
        )
    if unused:
        note(f"Leaving out tensors for which config.json has no place: {unused[0]}, of {len(unused)} in all.")


def _is_tied(checkpoint: Checkpoint, embedding: str, output: str) -> bool:
    if not checkpoint.config.flag("tie_word_embeddings", output not in checkpoint.shapes):
        return False
    has_both = embedding in checkpoint.shapes and output in checkpoint.shapes
    return not has_both or torch.equal(checkpoint.tensor(embedding), checkpoint.tensor(output))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [extent for extent in shape if extent != 1]


def _header(recipe: Recipe, type: str, kind: str) -> dict[str, Any]:
    return {
        "general.architecture": recipe.architecture,
        "general.type": kind,
        "general.file_type": FILE_TYPES[type],
        "general.quantization_version": 2,
    }


def _keys(recipe: Recipe) -> dict[str, Any]:
    return {f"{recipe.architecture}.{key}": value for key, value in recipe.hyperparameters.items()}


def _metadata(checkpoint: Checkpoint, recipe: Recipe, type: str) -> dict[str, Any]:
    templates = template_keys(checkpoint)
    return {
        **_header(recipe, type, "model"),
        **sampling_keys(checkpoint),
        **_keys(recipe),
        **tokenizer_keys(
            checkpoint,
            recipe.hyperparameters["vocab_size"],
            templates.get("tokenizer.chat_template", ""),
            pools=OUTPUT not in recipe.sources,
        ),
        **rerank_keys(recipe),
        **templates,
    }


def _pending(
    name: str, shape: tuple[int, ...], weight_type: WeightType, chunks: Iterator[NDArray[Any]]
) -> PendingTensor:
    return PendingTensor(name, shape, weight_type.id, weight_type.nbytes(math.prod(shape)), chunks)


def _chunks(
    checkpoint: Checkpoint,
    origin: Source,
    rotation: Rotation | None,
    weight_type: WeightType,
    advance: Callable[[float], None],
) -> Iterator[NDArray[np.uint8]]:
    width = origin.shape[-1]
    tensors: Iterable[Tensor]
    if shards := checkpoint.shards(origin.name):
        tensors = (shard.read() for shard in shards)
    else:
        whole = origin.transform(checkpoint.tensor(origin.name).view(origin.stored_shape or origin.shape))
        if origin.packed_as:
            yield whole.contiguous().numpy()
            advance(math.prod(origin.shape))
            return
        tensors = [whole]
    for rows in (
        x for each in tensors for x in torch.split(each.reshape(-1, width), math.ceil(CHUNK_WEIGHTS / width))
    ):
        # The rotation R is orthogonal, so w·x = R(w)·R(x): folding is the input's own transform, on each row.
        values = rotation.forward(rows.float()) if rotation else rows
        yield quantize(values, weight_type.name).blocks.numpy()
        advance(rows.numel())
