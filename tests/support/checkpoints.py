"""Tiny `transformers` checkpoints. Their weights come from numpy, so no version of torch changes them."""

import json
import zlib
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

VOCABULARY = 320  # wider than the tokenizer, as in published models
IM_START, IM_END, THINK, END_OF_TEXT = range(257, 261)
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 320,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": IM_END,
}
_LLAMA = _DECODER | {"model_type": "llama", "num_hidden_layers": 2}
_QWEN35 = _DECODER | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # three to a key head: with two, tiling would be its own inverse
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [3, 3, 2]},
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # short, so that pairs are kept, blended and slowed
}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0, "original_max_position_embeddings": 256}
_NARROW_HEADS = _LLAMA | {"head_dim": 32}  # llama.cpp takes these architectures' heads to fill the width
_GEMMA3 = _LLAMA | {
    "model_type": "gemma3_text",
    "query_pre_attn_scalar": 64,
    "sliding_window": 21,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
_PHI3 = _NARROW_HEADS | {"model_type": "phi3", "pad_token_id": None}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 10 for pair in range(12)],
    "long_factor": [1.5 + pair for pair in range(12)],
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_GPT_OSS = _LLAMA | {
    "model_type": "gpt_oss",
    "intermediate_size": 64,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 21,
    # YaRN's ramp then runs from pair 0 to 11.998, so it hardly matters that llama.cpp rounds its ends.
    "rope_parameters": _YARN
    | {"rope_theta": 488.0, "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False},
}
_GEMMA4 = _LLAMA | {
    "model_type": "gemma4_text",
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GRANITE = _NARROW_HEADS | {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.0,
}
_GRANITE_MOE = _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 64}
_GLM4_MOE = _LLAMA | {
    "model_type": "glm4_moe",
    "attention_bias": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
_GROWING_QUERIES = {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3, "factor": 32.0}
_MUSE_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_LFM2 = _NARROW_HEADS | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_NEMOTRON_H = _DECODER | {"model_type": "nemotron_h", "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32}
_NEMOTRON_H |= {"mamba_num_heads": 4, "mamba_head_dim": 48}
_NEMOTRON_H_MOE = _NEMOTRON_H | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
_NEMOTRON_H_MOE |= {"n_routed_experts": 6, "moe_intermediate_size": 64, "routed_scaling_factor": 2.5}
_NEMOTRON_H_MOE |= {"moe_shared_expert_intermediate_size": 192}
_GRANITE_HYBRID = {"model_type": "granitemoehybrid", "shared_intermediate_size": 192, "num_hidden_layers": 3}
_GRANITE_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_GRANITE_HYBRID |= {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
_LATENT = {key: x for key, x in _LLAMA.items() if key != "head_dim"} | {"num_key_value_heads": 4}
_LATENT |= {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 96}
_LATENT |= {"v_head_dim": 48, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_LATENT |= {"first_k_dense_replace": 1, "rms_norm_eps": 1e-6}  # `transformers` fixes the inner norms' ε.
_LATENT_YARN = {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
CONFIGS = {
    "llama": _LLAMA,
    "llama-tied": _LLAMA | {"tie_word_embeddings": True},
    "llama3": _LLAMA | {"rope_parameters": _LLAMA3_ROPE},
    "qwen35": _QWEN35,
    "qwen35-tied": _QWEN35 | {"tie_word_embeddings": True},
    "llama-biased": _NARROW_HEADS | {"attention_bias": True, "mlp_bias": True},
    "llama-linear": _LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    "llama-yarn": _LLAMA | {"rope_parameters": _YARN | {"attention_factor": 1.3}},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2": _NARROW_HEADS | {"model_type": "qwen2"},
    "qwen3": _LLAMA | {"model_type": "qwen3", "tie_word_embeddings": True, "rope_parameters": _YARN},
    "gemma3": _GEMMA3 | {"num_hidden_layers": 6},
    "gemma3-capped": _GEMMA3 | {"sliding_window_pattern": 2, "final_logit_softcapping": 3.0},
    "phi3": _PHI3,
    "phi3-long": _PHI3 | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 64},
    "mixtral": _LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 192},
    "qwen3moe": _LLAMA | _EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen35moe": _QWEN35
    | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 192},
    "gpt-oss": _GPT_OSS,
    "gemma4": _GEMMA4 | _KEYS_AS_VALUES,
    "gemma4-moe": _GEMMA4
    | _KEYS_AS_VALUES
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 64},
    "gemma4-small": _GEMMA4
    | {"num_hidden_layers": 6, "layer_types": _GEMMA4["layer_types"] * 3, "num_kv_shared_layers": 2}
    | {
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "use_double_wide_mlp": True,
    },
    "qwen3next": _QWEN35
    | _EXPERTS
    | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 192}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "qwen4exp": _QWEN35
    | _EXPERTS
    | {"model_type": "qwen4_exp_text", "shared_expert_intermediate_size": 192, "output_gate_type": "sigmoid"}
    | {"hc_count": 3, "hc_lowrank": 64, "ple_layer_ids": [2], "heads_per_ngram": 2, "split_ngram_parts": 4}
    | {"ngram_vocab_size_base": 100, "eos_token_id": 47}  # The prompt holds this id.
    | {
        "indexer_n_heads": 8,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
    }  # With fewer heads, scores tie at 0.
    | {"indexer_budget": 16, "indexer_compress_ratio": 4}
    | {"rope_parameters": _QWEN35["rope_parameters"] | {"partial_rotary_factor": 0.25}},
    "smollm3": _NARROW_HEADS | {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None},
    "mistral3": _LLAMA
    | {"model_type": "ministral3"}
    | {"rope_parameters": _YARN | _GROWING_QUERIES | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4moe": _GLM4_MOE | {"use_qk_norm": True, "n_group": 4, "topk_group": 2},
    "glm4moe-air": _GLM4_MOE | {"norm_topk_prob": False, "n_shared_experts": 2},
    "granite": _GRANITE | {"model_type": "granite"},
    "granitemoe": _GRANITE_MOE | {"model_type": "granitemoe"},
    "granitemoe-shared": _GRANITE_MOE | {"model_type": "granitemoeshared", "shared_intermediate_size": 128},
    "lfm2": _LFM2 | {"model_type": "lfm2", "block_multiple_of": 64},
    "lfm2moe": _LFM2 | _EXPERTS | {"model_type": "lfm2_moe", "num_dense_layers": 1},
    "nemotron_h": _NEMOTRON_H | {"layers_block_type": ["linear_attention", "mlp", "full_attention"]},
    "nemotron_h_moe": _NEMOTRON_H_MOE,
    "nemotron_h_moe-latent": _NEMOTRON_H_MOE | {"moe_latent_size": 64, "norm_topk_prob": False},
    "granitehybrid": _GRANITE | _GRANITE_HYBRID | {"num_local_experts": 0, "intermediate_size": 192},
    "granitehybrid-moe": _GRANITE_MOE | _GRANITE_HYBRID,
    "deepseek2-glm": _LATENT | {"model_type": "glm4_moe_lite", "scoring_func": "sigmoid"},
    "deepseek2-v3": _LATENT
    | _LATENT_YARN
    | {"model_type": "deepseek_v3", "scoring_func": "sigmoid", "n_group": 4, "topk_group": 2},
    "deepseek2-lite": _LATENT | _LATENT_YARN | {"model_type": "deepseek_v2", "q_lora_rank": None},
    "muse-glimmer": {
        "model_type": "muse_glimmer",
        "text_config": _DECODER
        | {"num_hidden_layers": 4, "sliding_window": 21, "rms_norm_eps": 0.01, "output_multiplier": 0.7}
        | {"final_logit_softcapping": 3.0, "qk_scale_factor": 1.5},
        "vision_config": _MUSE_VISION,
        "out_hidden_size": 64,
        "projector_hidden_size": 16,
    },
}


def tiny_model(name: str, **changes) -> torch.nn.Module:
    import transformers  # The import takes seconds, and many tests that import this module never need it.

    config = transformers.AutoConfig.for_model(**deepcopy(CONFIGS[name] | changes))
    multimodal = "vision_config" in CONFIGS[name]
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    learned = [
        each
        for each in model.named_buffers()
        if each[0].endswith(("layer_scalar", "correction_bias", "expert_bias"))
    ]
    for parameter_name, parameter in [*model.named_parameters(), *learned]:
        parameter.data = torch.from_numpy(_random_values(parameter_name, parameter.shape)).float()
    return model.eval()


def _random_values(name: str, shape: tuple[int, ...]) -> np.ndarray:
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if "norm" in name or name.endswith(("layer_scalar", "scale")):
        return rng.uniform(0.4, 1.2, shape)
    if name.endswith(".bias"):
        return rng.uniform(-0.5, 0.5, shape)
    if name.endswith("gate_up_proj_bias"):
        return rng.uniform(-8, 8, shape)  # so that gpt-oss clamps some
    if name.endswith("A_log"):
        return rng.uniform(-4, 0, shape)  # slow decay, so that early tokens still count at the end
    return rng.standard_normal(shape) * shape[-1] ** -0.5


def save_checkpoint(model: torch.nn.Module, folder: Path, **options) -> Path:
    model.save_pretrained(folder, **options)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def update_tensors(folder: Path, changes: dict) -> None:
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    del tensors  # and with them the map of the file
    save_file(kept, folder / "model.safetensors")


def update_json(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def byte_tokenizer(words: str = QWEN2_WORDS) -> Tokenizer:
    """The 256 bytes, one merge, and four added tokens."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    tokenizer = Tokenizer(models.BPE({text: token for token, text in enumerate(tokens)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>"), AddedToken("<|endoftext|>")])
    return tokenizer
