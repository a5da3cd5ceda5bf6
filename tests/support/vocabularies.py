"""Small byte-level vocabularies as GGUF metadata. Ids 0 to 255 are the bytes themselves."""

import numpy as np

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
START, END, THINK, END_THINK, UNUSED = range(256, 261)
FIRST_WORD = 261

_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_OTHERS = sorted(set(range(256)) - _PRINTABLE)
_ALPHABET = [chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)]


def spelled(text):
    return "".join(_ALPHABET[byte] for byte in text.encode())


def vocabulary(*, words=(), merges=(), template=CHATML, **overrides):
    """`words` take the ids from FIRST_WORD. `overrides` are keys under `tokenizer.ggml.`."""
    markers = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "[PAD260]"]
    own = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*_ALPHABET, *markers, *map(spelled, words)],
        "token_type": np.array([1] * 256 + [3, 3, 4, 4, 5] + [1] * len(words), np.int32),
        "merges": [f"{spelled(left)} {spelled(right)}" for left, right in merges],
        "bos_token_id": START,
        "eos_token_id": END,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (own | overrides).items()}
    return metadata | ({"tokenizer.chat_template": template} if template else {})


FIRST_BYTE, FIRST_PIECE = 3, 261


def sentencepiece(scores, /, **overrides):
    """<unk>, <s> and </s>, the bytes, two markers, and from FIRST_PIECE the pieces that `scores` has."""
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "<|user|>", "<b>"]
    own = {
        "model": "llama",
        "tokens": [*fixed, *scores],
        "token_type": np.array([2, 3, 3] + [6] * 256 + [3, 4] + [1] * len(scores), np.int32),
        "scores": np.array([0] * len(fixed) + [*scores.values()], np.float32),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (own | overrides).items()}
