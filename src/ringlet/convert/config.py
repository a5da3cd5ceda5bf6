"""Reads config.json as `transformers` does: with each architecture's defaults, and RoPE's older spellings."""

from typing import Any

# What the config classes of `transformers` assume for a key that is absent. A null means "derive it" instead.
_COMMON = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "hidden_act": "silu",
}
_MISTRAL = _COMMON | {
    "vocab_size": 32_000,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
_QWEN = _COMMON | {"vocab_size": 151_936, "max_position_embeddings": 32_768, "use_sliding_window": False}
_QWEN2 = _QWEN | {"intermediate_size": 22_016, "num_key_value_heads": 32}
_QWEN3_VL = _COMMON | {
    "vocab_size": 151_936,
    "max_position_embeddings": 128_000,
    "attention_bias": False,
    "rope_theta": 5e5,
}
_QWEN35 = _COMMON | {
    "vocab_size": 248_320,
    "max_position_embeddings": 32_768,
    "num_attention_heads": 16,
    "head_dim": 256,
    "attention_bias": False,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_GEMMA4 = {
    **{"vocab_size": 262_144, "num_hidden_layers": 30, "hidden_size": 2304, "intermediate_size": 9216},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rms_norm_eps": 1e-6},
    **{"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "tie_word_embeddings": True},
    **{"attention_k_eq_v": False, "num_kv_shared_layers": 0, "use_double_wide_mlp": False},
    "rope_parameters": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_GRANITE = _COMMON | {
    **{"vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048},
    **{"embedding_multiplier": 1, "logits_scaling": 1, "residual_multiplier": 1, "attention_multiplier": 1},
    "attention_bias": False,
}
_GRANITE_MOE = _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2}
_BERT = {
    **{"vocab_size": 30_522, "num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072},
    **{"num_attention_heads": 12, "max_position_embeddings": 512, "type_vocab_size": 2},
    **{"hidden_act": "gelu", "layer_norm_eps": 1e-12},
}
# fmt: off
_LATENT = {
    "hidden_act": "silu", "attention_bias": False, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 1536, "rms_norm_eps": 1e-6,
}
_LFM2 = {
    "vocab_size": 65_536, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    "max_position_embeddings": 128_000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "bert": _BERT,
    "deepseek_v2": _COMMON | _LATENT | {
        "vocab_size": 102_400, "intermediate_size": 11_008, "max_position_embeddings": 2048,
        "mlp_bias": False, "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407,
        "routed_scaling_factor": 1.0,
    },
    "deepseek_v3": _LATENT | {
        "vocab_size": 129_280, "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18_432,
        "num_attention_heads": 128, "max_position_embeddings": 4096, "first_k_dense_replace": 3,
        "n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8,
        "topk_group": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
    },
    "gemma3_text": {
        "vocab_size": 262_208, "num_hidden_layers": 26, "hidden_size": 2304, "intermediate_size": 9216,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072, "sliding_window": 4096, "rms_norm_eps": 1e-6, "rope_theta": 1e6,
        "hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "tie_word_embeddings": True,
    },
    "gemma4_text": _GEMMA4 | {
        "max_position_embeddings": 131_072, "sliding_window": 512, "hidden_size_per_layer_input": 256,
    },
    "gemma4_unified_text": _GEMMA4 | {
        "max_position_embeddings": 262_144, "sliding_window": 1024, "use_bidirectional_attention": "vision",
    },
    "glm4_moe": _COMMON | {
        "vocab_size": 151_552, "num_hidden_layers": 46, "intermediate_size": 10_944, "rms_norm_eps": 1e-5,
        "num_attention_heads": 96, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
        "attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.5, "norm_topk_prob": True,
        "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
        "n_shared_experts": 1, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1,
    },
    "glm4_moe_lite": _LATENT | {
        "vocab_size": 154_880, "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10_240,
        "num_attention_heads": 20, "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5,
        "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_routed_experts": 64,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "n_shared_experts": 1,
        "routed_scaling_factor": 1.8, "norm_topk_prob": True,
    },
    "gpt_oss": {
        "vocab_size": 201_088, "num_hidden_layers": 36, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
        "max_position_embeddings": 131_072, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 15e4,
        "num_local_experts": 128, "num_experts_per_tok": 4,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096,
        },
    },
    "granite": _GRANITE | {"mlp_bias": False},
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE_MOE | {
        "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": True, "mamba_proj_bias": False,
    },
    "granitemoeshared": _GRANITE_MOE,
    "lfm2": _LFM2 | {
        "hidden_size": 2560, "intermediate_size": 12_288, "block_auto_adjust_ff_dim": True,
        "block_multiple_of": 256,
    },
    "lfm2_moe": _LFM2 | {
        "hidden_size": 2048, "intermediate_size": 7168, "num_dense_layers": 2, "num_experts": 32,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1792, "use_expert_bias": True,
        "norm_topk_prob": True,
    },
    "llama": _COMMON | {
        "vocab_size": 32_000, "intermediate_size": 11_008, "max_position_embeddings": 2048,
        "attention_bias": False, "mlp_bias": False,
    },
    "ministral3": _MISTRAL | {
        "vocab_size": 131_072, "num_hidden_layers": 34, "head_dim": 128, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1,
        },
    },
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {
        "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
    },
    "modernbert": {
        "vocab_size": 50_368, "num_hidden_layers": 22, "hidden_size": 768, "intermediate_size": 1152,
        "num_attention_heads": 12, "max_position_embeddings": 8192, "hidden_activation": "gelu",
        "norm_eps": 1e-5, "local_attention": 128, "attention_bias": False, "mlp_bias": False,
        "rope_theta": 16e4,
    },
    "muse_glimmer_text": {
        "vocab_size": 202_048, "num_hidden_layers": 52, "hidden_size": 6656, "intermediate_size": 19_968,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072, "sliding_window": 2048, "hidden_activation": "silu",
        "attention_bias": False, "final_logit_softcapping": 20.0, "qk_scale_factor": 3.87,
        "output_multiplier": 0.19611613513818404,
    },
    "nemotron_h": {
        "vocab_size": 131_072, "hidden_size": 4096, "intermediate_size": 21_504, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "mlp_bias": False,
        "layer_norm_epsilon": 1e-5, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8,
        "ssm_state_size": 128, "conv_kernel": 4, "use_conv_bias": True, "use_bias": False,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
        "routed_scaling_factor": 1.0, "norm_topk_prob": True,
    },
    "nomic_bert": _BERT | {
        "vocab_size": 30_528, "max_position_embeddings": 2048, "hidden_act": "silu", "rope_theta": 1e3,
    },
    "phi3": _COMMON | {
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    },
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": _QWEN | {
        "vocab_size": 152_064, "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29_568,
        "num_attention_heads": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
    },
    "qwen3": _QWEN2 | {"head_dim": 128, "attention_bias": False},
    "qwen3_5_moe_text": _QWEN35 | {
        "num_hidden_layers": 40, "hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    },
    "qwen3_5_text": _QWEN35 | {"intermediate_size": 12_288, "num_key_value_heads": 4},
    "qwen3_moe": _QWEN | {
        "num_hidden_layers": 24, "hidden_size": 2048, "num_key_value_heads": 4, "attention_bias": False,
        "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    "qwen3_next": _QWEN35 | {
        "vocab_size": 151_936, "num_hidden_layers": 48, "hidden_size": 2048, "num_key_value_heads": 2,
        "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "norm_topk_prob": True,
    },
    "qwen3_vl_moe_text": _QWEN3_VL | {
        "num_hidden_layers": 24, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16,
        "num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
    },
    "qwen3_vl_text": _QWEN3_VL | {"intermediate_size": 22_016, "num_key_value_heads": 32, "head_dim": 128},
    "qwen4_exp_text": _QWEN35 | {
        "num_hidden_layers": 40, "hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 512,
        "num_experts_per_tok": 10, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "norm_topk_prob": True, "hc_count": 4, "hc_lowrank": 320, "ngram_size": 3, "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4, "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
    },
    "roberta": _BERT | {"vocab_size": 50_265},
    "smollm3": _COMMON | {
        "vocab_size": 128_256, "num_hidden_layers": 36, "hidden_size": 2048, "intermediate_size": 11_008,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32_768,
        "rope_theta": 2e6, "use_sliding_window": False, "attention_bias": False, "mlp_bias": False,
        "tie_word_embeddings": True,
    },
    "xlm-roberta": _BERT,
}
# fmt: on

# An architecture with no default for one of these ignores it, so a stray one must change nothing.
_SWITCHES = {"attention_bias", "mlp_bias", "hidden_act", "hidden_activation", "norm_topk_prob"}


def text_config(given: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's settings, with all of RoPE's under `rope_parameters`."""
    config = given | _object(given.get("text_config"))
    model_type = config.get("model_type")
    defaults = DEFAULTS.get(str(model_type)) or DEFAULTS.get(f"{model_type}_text", {})
    config = defaults | {key: x for key, x in config.items() if key in defaults or key not in _SWITCHES}

    older, newer = _object(config.get("rope_scaling")), _object(config.get("rope_parameters"))
    if defaults is DEFAULTS["gemma3_text"] or "full_attention" in newer:  # Sliding layers have their own.
        rope = _object(newer.get("full_attention")) | older | _only(newer, "sliding_attention")
    else:
        rope = older or newer or defaults.get("rope_parameters", {})
    rope = _only(config, "rope_theta", "partial_rotary_factor") | _only(rope, *rope)
    original = "original_max_position_embeddings"
    rope = {original: config.get("max_position_embeddings")} | rope | _only(config, original)
    return config | {"rope_parameters": rope}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _only(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: values[key] for key in keys if values.get(key) is not None}
