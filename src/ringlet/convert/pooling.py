"""Adds to a recipe what makes a checkpoint an embedding model or a reranker."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ringlet.convert.added_tokens import load_tokenizer, tokenizer_settings
from ringlet.convert.checkpoint import Checkpoint
from ringlet.convert.files import MODULES, parse_json
from ringlet.convert.recipe import Recipe
from ringlet.convert.weight_reader import WeightReader
from ringlet.errors import ModelError
from ringlet.models import Pooling
from ringlet.text.pooling_prompts import RERANK_TEMPLATE
from ringlet.weights.rotation import EMBEDDING, OUTPUT

# sentence-transformers has a flag for each mode or, since its version 5, names one.
_MODES = {
    **dict.fromkeys(("mean_tokens", "mean"), Pooling.MEAN),
    **dict.fromkeys(("cls_token", "cls"), Pooling.FIRST),
    "lasttoken": Pooling.LAST,
}
# This is the prompt on which Qwen3-Reranker was trained, with its default instruction.
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def with_pooling(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    """Return a recipe with its pooling and its head, and no LM head. One that generates stays as it is."""
    if "pooling_type" in recipe.hyperparameters:
        return recipe
    modules = _modules(checkpoint)
    if recipe.architecture == "qwen3" and _is_qwen3_reranker(checkpoint, modules):
        keys = {"pooling_type": int(Pooling.RANK), "classifier.output_labels": ["yes", "no"]}
        head = {"cls.output.weight": _yes_and_no(checkpoint, recipe)}
    elif "Pooling" in modules:
        if unknown := modules.keys() - {"Transformer", "Pooling", "Dense", "Normalize"}:
            raise ModelError(f"GGUF cannot hold the module {min(unknown)} of {MODULES}; use another model.")
        keys = {"pooling_type": int(_pooling(checkpoint, modules["Pooling"][0]))}
        head = _dense_layers(checkpoint, modules.get("Dense", []))
        config = checkpoint.config
        if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
            keys["attention.causal"] = False
        for name, weight in head.items():
            stem = name.removesuffix(".weight")
            keys |= {f"{stem}_feat_in": weight.shape[1], f"{stem}_feat_out": weight.shape[0]}
    else:
        return recipe
    return replace(
        recipe,
        hyperparameters=recipe.hyperparameters | keys,
        sources={name: source for name, source in recipe.sources.items() if name != OUTPUT},
        computed=recipe.computed | head,
        skipped=(*recipe.skipped, "lm_head.*"),
    )


def rerank_keys(recipe: Recipe) -> dict[str, Any]:
    return {RERANK_TEMPLATE: _QWEN3_PROMPT} if "cls.output.weight" in recipe.computed else {}


def _modules(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Return the folders of the sentence-transformers modules, by the name of their class."""
    listed: Any = parse_json(checkpoint.folder / MODULES) if MODULES in checkpoint.files else []
    modules: dict[str, list[str]] = {}
    try:
        for module in listed:
            modules.setdefault(module["type"].rpartition(".")[2], []).append(
                PurePosixPath(module["path"]).name
            )
    except (TypeError, KeyError, AttributeError):
        raise ModelError(f"{checkpoint.folder / MODULES} is no list of modules; download it again.") from None
    return modules


def _pooling(checkpoint: Checkpoint, folder: str) -> Pooling:
    settings, flag = checkpoint.json(f"{folder}/config.json"), "pooling_mode_"
    modes = [key.removeprefix(flag) for key, is_set in settings.items() if key.startswith(flag) and is_set]
    mode = " + ".join(modes) or str(settings.get("pooling_mode"))
    if mode not in _MODES:
        raise ModelError(f"GGUF cannot hold the pooling {mode}; use a model with mean, cls or lasttoken.")
    return _MODES[mode]


def _dense_layers(checkpoint: Checkpoint, folders: list[str]) -> dict[str, Tensor]:
    weights = {}
    for number, folder in enumerate(folders, 2):
        activation = str(checkpoint.json(f"{folder}/config.json").get("activation_function"))
        tensors = WeightReader().tensors(checkpoint.folder / folder / "model.safetensors")
        if number > 3 or not activation.endswith("Identity") or tensors.keys() != {"linear.weight"}:
            raise ModelError(
                f"GGUF cannot hold {folder}: it takes two dense layers at most, with no bias or activation; "
                "use another model."
            )
        weights[f"dense_{number}.weight"] = tensors["linear.weight"].read()
    return weights


def _is_qwen3_reranker(checkpoint: Checkpoint, modules: dict[str, list[str]]) -> bool:
    """Its config is that of any Qwen3, so its name must tell. The hub's cache has that two folders up."""
    folder = checkpoint.folder.resolve()
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
    return "LogitScore" in modules or "qwen3-reranker" in name.lower()


def _yes_and_no(checkpoint: Checkpoint, recipe: Recipe) -> Tensor:
    ids = load_tokenizer(checkpoint, tokenizer_settings(checkpoint))["model"]["vocab"]
    heads = [recipe.sources[name].name for name in (OUTPUT, EMBEDDING)]
    if not ({"yes", "no"} <= ids.keys() and (stored := [x for x in heads if x in checkpoint.shapes])):
        raise ModelError(f"{checkpoint.folder} has no logits for yes and no; download the checkpoint again.")
    return checkpoint.tensor(stored[0])[torch.tensor([ids["yes"], ids["no"]])]
