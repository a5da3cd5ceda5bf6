"""Writes a tiny model that makes one given tool call, and confirms the result if that holds a given word.

Its next token depends only on the last one. The chat template ends each prompt with a cue: `?` when tools are
offered, `!` once a tool's result has the word, and `.` otherwise.
"""

import json
import string
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from ringlet.gguf import PendingTensor, write_gguf

CONFIRMATION = "The round trip is complete."
CONTEXT = 131072

_WIDTH = 64
_TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call a tool as <tool_call>{"name": ..., "arguments": ...}</tool_call>
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- set results = messages | selectattr("role", "eq", "tool") | map(attribute="content") | list %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ "!" if "WORD" in results | join else "?" if tools and not results else "." }}
{%- endif %}"""


def write(path: Path, name: str, arguments: dict[str, Any], word: str) -> None:
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    call = f'{name}", "arguments": {json.dumps(arguments)}}}\n'  # The grammar forces what precedes this.
    said = [spell(text)[0][0] for text in (call, CONFIRMATION, "Nothing to do.")]
    # Pairs of letters nearly halve an agent's long prompt.
    pairs = list(product("Ġ" + string.ascii_lowercase, string.ascii_lowercase))
    plain = [*sorted(ByteLevel.alphabet()), *map("".join, pairs), *said]
    tokens = [*plain, "<tool_call>", "</tool_call>", "<|im_start|>", "<|im_end|>"]
    replies = (
        [said[0], "</tool_call>", "<|im_end|>"],
        ["!", said[1], "<|im_end|>"],
        [".", said[2], "<|im_end|>"],
    )
    steps = [("?", "<tool_call>"), *(step for reply in replies for step in pairwise(reply))]

    embedding, head = np.zeros((2, len(tokens), _WIDTH), np.float32)
    embedding[:, -1] = 1  # Every token outside the script leads to the call.
    head[[tokens.index(each) for each in (said[0], '"', "Ċ")], -1] = 15, 10, 5
    for column, (last, following) in enumerate(steps):
        embedding[tokens.index(last)] = np.eye(_WIDTH)[column]
        head[tokens.index(following), column] = 5
    matrices = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    weights = {
        "token_embd": embedding,
        "output": head,
        **dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], np.ones(_WIDTH, np.float32)),
        **{f"blk.0.{matrix}": np.zeros((_WIDTH, _WIDTH), np.float32) for matrix in matrices},
    }
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-9,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.array([1] * len(plain) + [4, 4, 3, 3], np.int32),
        "tokenizer.ggml.merges": [*map(" ".join, pairs)],
        "tokenizer.ggml.bos_token_id": len(tokens) - 2,
        "tokenizer.ggml.eos_token_id": len(tokens) - 1,
        "tokenizer.chat_template": _TEMPLATE.replace("WORD", word),
    }
    tensors = [PendingTensor(f"{key}.weight", x.shape, 0, x.nbytes, [x]) for key, x in weights.items()]
    write_gguf(path, metadata, tensors)
