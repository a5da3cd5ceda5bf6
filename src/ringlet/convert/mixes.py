"""Chooses each matrix's weight type. The K-quant file types mix types as `llama-quantize` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ringlet.convert.recipe import Recipe, Source
from ringlet.progress import note
from ringlet.quant import TYPES, WeightType
from ringlet.weights.rotation import EMBEDDING, OUTPUT

# These have blocks of 32, for widths that 256 does not divide.
_FALLBACKS = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0"}


def choose_types(sources: Mapping[str, Source], recipe: Recipe, file_type: str) -> dict[str, WeightType]:
    kept = {name: origin.packed_as for name, origin in sources.items() if origin.packed_as}
    matrices = [name for name, x in sources.items() if len(x.shape) > 1 and not x.keep_f32]
    if file_type.endswith("_K_M"):
        wanted = _medium_mix(matrices, file_type.removesuffix("_M"), recipe.hyperparameters)
    else:
        wanted = dict.fromkeys(matrices, file_type)
    if file_type == "Q2_0":
        note("Q2_0 rounds weights to three values. Only a model trained ternary survives that.")
        wanted |= {name: "Q4_0" for name in matrices if name in recipe.mtp_block}  # It is never ternary.

    fitted = {name: _fitting(kind, sources[name].shape[-1]) for name, kind in wanted.items()} | kept
    if misfits := [kind for name, kind in fitted.items() if kind != wanted[name] and name not in kept]:
        note(
            f"{len(misfits)} matrices take {' or '.join(sorted(set(misfits)))}: {file_type} needs widths "
            f"that {TYPES[file_type.removesuffix('_M')].block} divides."
        )
    return {name: TYPES[fitted.get(name, "F32")] for name in sources}


def _fitting(kind: str, width: int) -> str:
    return next(each for each in (kind, _FALLBACKS.get(kind, kind), "F16") if width % TYPES[each].block == 0)


def _medium_mix(matrices: Sequence[str], base: str, keys: Mapping[str, Any]) -> dict[str, str]:
    """Give more bits to the head, and to half of the value and down projections."""

    def named(*kinds: str) -> list[str]:
        return [name for name in matrices if name.split(".")[-2] in kinds]

    types, layers = dict.fromkeys(matrices, base), keys["block_count"]
    values = named("attn_v", "attn_qkv")
    if layers == 80 and np.max(keys["attention.head_count_kv"]) < keys["attention.head_count"]:
        types |= dict.fromkeys(values, "Q5_K")  # A 70B model's values are a small part of it.
    types |= {name: "Q6_K" for index, name in enumerate(values) if _is_sensitive(index, len(values))}
    for name in named("ffn_down", "ffn_down_exps", "ffn_down_shexp"):
        if _is_sensitive(int(name.split(".")[1]), layers):
            types[name] = "Q6_K"
    if keys.get("expert_count") == 8:  # Attention is a small part of a Mixtral.
        types |= dict.fromkeys([*values, *named("attn_k")], "Q8_0")
        types |= dict.fromkeys(named("attn_output"), "Q5_K")
    return types | {OUTPUT if OUTPUT in types else EMBEDDING: "Q6_K"}


def _is_sensitive(index: int, count: int) -> bool:
    """Select the first and the last eighth of the layers, and every third one between them."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2
