"""Tiny checkpoints of models that embed or rerank, and their results in `transformers`."""

import json
import string
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import _random_values, byte_tokenizer

CONTEXT, VOCABULARY = 96, 320
_SIZES = {
    **{"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "max_position_embeddings": CONTEXT, "pad_token_id": 1},
}
_XLMR = _SIZES | {"model_type": "xlm-roberta", "max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1}
_MODERN = _SIZES | {
    **{"model_type": "modernbert", "num_hidden_layers": 4, "local_attention": 8},
    **{"global_rope_theta": 500.0, "local_rope_theta": 20.0},
    **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
}
_DECODER = _SIZES | {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}
_QWEN3 = _DECODER | {"model_type": "qwen3", "max_position_embeddings": 512}
_GEMMA = _DECODER | {
    **{"model_type": "gemma3_text", "use_bidirectional_attention": True, "num_hidden_layers": 6},
    **{"sliding_window": 8, "query_pre_attn_scalar": 32},
}
# Each has its config, and its pooling as sentence-transformers names it.
EMBEDDERS = {
    "bert": (_SIZES | {"model_type": "bert"}, "mean_tokens"),
    "xlm-r": (_XLMR, "cls_token"),
    "nomic-bert": (_SIZES | {"model_type": "nomic_bert"}, "mean_tokens"),
    "modern-bert": (_MODERN, "mean_tokens"),
    "gemma-embedding": (_GEMMA, "mean_tokens"),
    "qwen3-embedding": (_QWEN3, "lasttoken"),
}
RERANKERS = {
    "bert-reranker": EMBEDDERS["bert"][0] | {"num_labels": 1},
    "xlm-r-reranker": _XLMR | {"num_labels": 1},
    "modern-bert-reranker": _MODERN | {"num_labels": 1, "classifier_pooling": "mean"},
    "qwen3-reranker": _QWEN3,
}
_WORDS = ["the", "cat", "sat", "at", "yes", "no"]


def _wordpiece() -> Tokenizer:
    pieces = [*_WORDS, *string.ascii_lowercase]
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *pieces, *(f"##{x}" for x in pieces), *".,?"]
    tokenizer = Tokenizer(models.WordPiece({text: token for token, text in enumerate(tokens)}))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(tokens[:4])
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def _unigram() -> Tokenizer:
    pieces = [*_WORDS, *(f"▁{x}" for x in _WORDS), "▁", *string.ascii_letters, *".,?"]
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    scored = [(x, 0.0) for x in specials] + [(x, -3 - i * 7 % 11 / 4) for i, x in enumerate(pieces)]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    tokenizer.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer


def tokenizer_of(name: str) -> Tokenizer:
    if name.startswith(("bert", "nomic", "xlm-r")):
        return _unigram() if name.startswith("xlm-r") else _wordpiece()
    tokenizer = byte_tokenizer()
    if name == "qwen3-reranker":
        described = json.loads(tokenizer.to_str())
        described["model"]["vocab"] |= {x["content"]: x["id"] for x in described["added_tokens"]}
        described["model"]["vocab"] |= {"yes": 270, "no": 271}
        return Tokenizer.from_str(json.dumps(described))
    ends = [(text, tokenizer.token_to_id(text)) for text in ("<|endoftext|>", "<|im_start|>")]
    closing = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=ends)
    tokenizer.post_processor = closing if name.startswith("qwen3") else processors.BertProcessing(*ends)
    return tokenizer


def save_encoder(name: str, folder: Path) -> torch.nn.Module:
    import transformers  # The import takes seconds.

    settings, pooling = EMBEDDERS.get(name) or (RERANKERS[name], None)
    auto = transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification
    auto = transformers.AutoModelForCausalLM if name == "qwen3-reranker" else auto
    model = auto.from_config(transformers.AutoConfig.for_model(**deepcopy(settings))).eval()
    for key, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(_random_values(key.lower(), parameter.shape)).float()
    model.save_pretrained(folder)
    tokenizer_of(name).save(str(folder / "tokenizer.json"))
    if pooling:
        modules = {"1_Pooling": {f"pooling_mode_{pooling}": True, "pooling_mode_max_tokens": False}}
        for path, shape in {"2_Dense": (128, 64), "3_Dense": (48, 128)}.items() if "gemma" in name else ():
            (folder / path).mkdir()
            weight = torch.from_numpy(_random_values(path, shape)).float()
            save_file({"linear.weight": weight}, folder / path / "model.safetensors")
            modules[path] = {"out_features": shape[0], "in_features": shape[1]}
            modules[path]["activation_function"] = "torch.nn.modules.linear.Identity"
        for path, config in modules.items():
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
        listed = [{"path": path, "type": f"sentence_transformers.models.{path[2:]}"} for path in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
    return model


@torch.no_grad()
def expected_embedding(name: str, model: torch.nn.Module, folder: Path, text: str) -> torch.Tensor:
    states = model(torch.tensor([tokenizer_of(name).encode(text).ids])).last_hidden_state[0]
    x = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}[EMBEDDERS[name][1]]
    for path in sorted(folder.glob("*_Dense/model.safetensors")):
        x = load_file(path)["linear.weight"] @ x
    return x


@torch.no_grad()
def expected_score(name: str, model: torch.nn.Module, query: str, document: str, template: str) -> float:
    tokenizer = tokenizer_of(name)
    if name == "qwen3-reranker":
        ids = tokenizer.encode(template.format(query=query, document=document)).ids
        return float(model(torch.tensor([ids])).logits[0, -1, [270, 271]].softmax(0)[0])
    pair = tokenizer.encode(query, document)
    segments = {"token_type_ids": torch.tensor([pair.type_ids])} if name == "bert-reranker" else {}
    return float(model(torch.tensor([pair.ids]), **segments).logits)
