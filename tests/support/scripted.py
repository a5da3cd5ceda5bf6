"""A real llama file whose next token depends only on the last one, so that tests know its every reply.

Its layer is all zeros. The head's row for a token is the sum of the embeddings of those that lead to it.

    after a newline   SENTENCE, then the end token
    after "a"         "baba...", for ever
    after "?"         "x" or "y" by chance, "x" being likelier, for ever
    after "!"         the unused token if that could be drawn, else "."; then the end token
"""

from itertools import pairwise

import numpy as np

from ringlet.gguf import PendingTensor, write_gguf
from tests.support.vocabularies import END, FIRST_WORD, UNUSED, vocabulary

WORDS = ["[bold]The", " quick", " brown", " :fox: "]
SENTENCE = "[bold]The quick brown :fox: 🦊."
SENTENCE_IDS = [*range(FIRST_WORD, FIRST_WORD + len(WORDS)), *"🦊.".encode()]
VOCABULARY = FIRST_WORD + len(WORDS)
CONTEXT = 2048

_WIDTH, _HEAD, _CERTAIN = 320, 64, 40.0


def write_scripted(path, metadata=None):
    logits = np.zeros((VOCABULARY, _WIDTH), np.float32)  # [next token, last token]
    for last, following in [*pairwise([ord("\n"), *SENTENCE_IDS, END]), *pairwise(b"aba"), b"!."]:
        logits[following, last] = _CERTAIN
    logits[UNUSED, ord("!")] = 2 * _CERTAIN
    logits[ord("x"), list(b"?xy")] = _CERTAIN
    logits[ord("y"), list(b"?xy")] = _CERTAIN - 0.5

    square, narrow, ones = np.zeros((_WIDTH, _WIDTH)), np.zeros((_HEAD, _WIDTH)), np.ones(_WIDTH)
    weights = {
        "token_embd": np.eye(VOCABULARY, _WIDTH),
        "output_norm": ones / np.sqrt(_WIDTH),  # keeps a one-hot row as it is
        "output": logits,
        **{f"blk.0.{name}": ones for name in ("attn_norm", "ffn_norm")},
        **{f"blk.0.{name}": narrow for name in ("attn_k", "attn_v")},
        **{f"blk.0.{name}": square for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")},
    }
    settings = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": CONTEXT,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _WIDTH,
        "llama.attention.head_count": _WIDTH // _HEAD,
        "llama.attention.head_count_kv": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-9,
    }
    tensors = [
        PendingTensor(f"{name}.weight", values.shape, 0, 4 * values.size, [values.astype(np.float32)])
        for name, values in weights.items()
    ]
    write_gguf(path, settings | vocabulary(words=WORDS) | (metadata or {}), tensors)
    return path
