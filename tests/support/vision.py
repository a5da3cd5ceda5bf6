"""Tiny `transformers` checkpoints that see, their files, and what `transformers` makes of a picture."""

import io
import json
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from ringlet.config import EngineConfig
from ringlet.convert import convert, projector_path
from ringlet.engine import LogitsParams
from ringlet.llm.loaded_model import LoadedModel
from tests.support.checkpoints import CONFIGS, END_OF_TEXT, _random_values, byte_tokenizer, save_checkpoint
from tests.support.shared import shared_copy

PLACEHOLDER, START, END = range(END_OF_TEXT + 1, END_OF_TEXT + 4)
_TOKENS = {  # The placeholder comes first.
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>"],
    "qwen": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4": ["<pad>", "<|image>", "<image|>"],
}
_TOWER = {"hidden_size": 64, "intermediate_size": 88, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 128}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [0, 2]}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 24, "position_embedding_size": 256}
_QWEN_IDS = {"image_token_id": PLACEHOLDER, "vision_start_token_id": START, "vision_end_token_id": END}
_HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.7]}
_AREA = _HALVES | {"patch_size": 4, "size": {"shortest_edge": 6 * 64, "longest_edge": 90 * 64}}


def _qwen(model_type, text, vision, sections=None):
    text = CONFIGS[text] | {"model_type": f"{model_type}_text"}
    if sections:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
    config = {"model_type": model_type, "text_config": text, "vision_config": vision, **_QWEN_IDS}
    return "qwen", config, "Qwen2VL", _AREA


def _gemma4(text, vision):
    config = {"model_type": "gemma4", "text_config": text | {"pad_token_id": PLACEHOLDER}}
    config |= {"vision_config": _GEMMA4 | vision, "image_token_id": PLACEHOLDER}
    return "gemma4", config, "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}


# Each has its family of tokens, its config, and its image processor with that one's settings.
MODELS = {
    "smolvlm": (
        "idefics3",
        {"model_type": "idefics3", "text_config": CONFIGS["llama"] | {"pad_token_id": None}}
        | {"vision_config": _SIGLIP | {"image_size": 32}, "image_token_id": PLACEHOLDER},
        "Idefics3",
        _HALVES | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    ),
    "qwen35": _qwen("qwen3_5", "qwen35", _QWEN3),
    "qwen3vl": _qwen("qwen3_vl", "qwen3", _DEEPSTACK, [14, 10, 8]),
    "qwen3vlmoe": _qwen("qwen3_vl_moe", "qwen3moe", _DEEPSTACK, [14, 10, 8]),
    "qwen25vl": _qwen(
        "qwen2_5_vl", "qwen2", _QWEN | {"window_size": 24, "fullatt_block_indexes": [1]}, [4, 7, 5]
    ),
    "gemma3": (
        "gemma3",
        {"model_type": "gemma3", "text_config": CONFIGS["gemma3-capped"] | {"final_logit_softcapping": None}}
        | {"vision_config": _SIGLIP | {"image_size": 64, "vision_use_head": False}, "mm_tokens_per_image": 64}
        | {"image_token_index": PLACEHOLDER},
        "Gemma3",
        _HALVES | {"size": {"height": 64, "width": 64}, "image_seq_length": 64},
    ),
    "gemma4": _gemma4(CONFIGS["gemma4"] | {"use_bidirectional_attention": "vision"}, {"standardize": True}),
    # Its own image processor needs torchvision. Gemma 4's gives the same, with one patch to a token.
    "gemma4-unified": (
        "gemma4",
        {"model_type": "gemma4_unified", "image_token_id": PLACEHOLDER}
        | {
            "text_config": CONFIGS["gemma4"]
            | {"model_type": "gemma4_unified_text", "pad_token_id": PLACEHOLDER}
        }
        | {
            "vision_config": {
                "patch_size": 4,
                "mm_embed_dim": 64,
                "output_proj_dims": 64,
                "mm_posemb_size": 80,
            }
        },
        "Gemma4",
        {"patch_size": 12, "pooling_kernel_size": 1, "max_soft_tokens": 70},
    ),
    "gemma4-small": _gemma4(CONFIGS["gemma4-small"], {"use_clipped_linears": True}),
}


def image_processor(name):
    import transformers

    *_, kind, settings = MODELS[name]
    return getattr(transformers, f"{kind}ImageProcessorPil")(**settings)


@cache
def oracle(name):
    import transformers

    config = transformers.AutoConfig.for_model(**deepcopy(MODELS[name][1]))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    learned = (
        each for each in model.named_buffers() if each[0].endswith(("scalar", "std_bias", "std_scale"))
    )
    for key, tensor in [*model.named_parameters(), *learned]:
        values = _random_values(key, tensor.shape) * (0.3 if tensor.ndim > 3 else 1)
        if name.startswith("gemma4") and "q_norm" in key:  # Nothing else keeps its scores small.
            values /= len(values) ** 0.5
        tensor.data = torch.from_numpy(values).float()
    for key, bound in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            bound.fill_(-1.1 if key.endswith("min") else 1.3)
    return model.eval()


def write_checkpoint(name, folder: Path) -> Path:
    save_checkpoint(oracle(name), folder)
    tokenizer, family = byte_tokenizer(), MODELS[name][0]
    tokenizer.add_special_tokens(_TOKENS[family])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor(name).to_dict()))
    return folder


def write_model(name, folder: Path) -> Path:
    """Write a model in F32, with its projector beside it."""

    @cache
    def converted():
        convert(
            write_checkpoint(name, folder / "checkpoint"), made := folder / "checkpoint/m.gguf", type="F32"
        )
        return made

    def take(locate, path):
        locate(converted()).replace(path)

    model = folder / f"{name}.gguf"
    for kind, locate in ("projector", projector_path), ("model", Path):
        shared_copy(f"vision {name} {kind}", locate(model), partial(take, locate))
    return model


def load(path, **options) -> LoadedModel:
    return LoadedModel(path, EngineConfig(**{"device": "cpu", "context": 512, "threads": 1} | options))


def noise(width, height, seed=0) -> Image.Image:
    """Blobs of colour with fine grain, so that both the order of patches and the filter show."""
    rng = np.random.RandomState(seed)
    blobs = Image.fromarray(rng.randint(0, 200, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blobs) + rng.randint(0, 56, (height, width, 3), np.uint8))


def drawn(word, size=(640, 200)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", ImageFont.load_default(110), "mm")
    return image


def saved(image, format="PNG", **options) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(*content):
    return [{"role": "user", "content": [*content]}]


def logits_of(model: LoadedModel, prompt) -> torch.Tensor:
    engine = model.driver.open_engine()
    request = engine.submit_logits(prompt.ids, LogitsParams())
    request.media = prompt.media
    engine.run_until_done(request)
    return torch.from_numpy(request.logits)


@torch.no_grad()
def expected_logits(name, ids, images) -> torch.Tensor:
    """`transformers` cuts the pictures itself, and refuses ids with another count of placeholders."""
    inputs, ids = dict(image_processor(name)([images], return_tensors="pt")), torch.tensor([ids])
    for unwanted in "num_crops", "num_soft_tokens_per_image":
        inputs.pop(unwanted, None)
    if name != "smolvlm":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == PLACEHOLDER).int()
    if name == "gemma4-unified":  # Its `forward` and its `generate` make other masks, and the latter's count.
        model, types = oracle(name), inputs["mm_token_type_ids"]
        places = torch.zeros(*ids.shape, 1), None, None, torch.arange(ids.shape[1])[None]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, *places, mm_token_type_ids=types
        )
    return oracle(name)(input_ids=ids, **inputs).logits[0]
