"""Builds a fill-in-the-middle (FIM) prompt in llama.cpp's layout:

[REP "myproject\\n"] {SEP name "\\n" text} [SEP "filename\\n"] [BOS] PRE prefix middle SUF suffix MID
"""

from collections.abc import Mapping

from ringlet.gguf import Metadata
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import Infill
from ringlet.text import Tokenizer, TokenLimit


def _spellings(word: str, *others: str) -> tuple[str, ...]:
    return f"<|fim_{word}|>", f"<fim_{word}>", f"<fim-{word}>", *others


# For each role: its key in old files, and the texts by which it is found if the file has no key.
_ROLES = {
    "pre": ("prefix", _spellings("prefix", "▁<PRE>", "<PRE>", "<｜fim▁begin｜>", "<|code_prefix|>")),
    "suf": ("suffix", _spellings("suffix", "▁<SUF>", "<SUF>", "<｜fim▁hole｜>", "<|code_suffix|>")),
    "mid": ("middle", _spellings("middle", "▁<MID>", "<MID>", "<｜fim▁end｜>", "<|code_middle|>")),
    "rep": ("fim_rep", ("<|repo_name|>", "<reponame>")),
    "sep": ("fim_sep", ("<|file_sep|>",)),
}
_TEXTS = frozenset(text for _, texts in _ROLES.values() for text in texts)


def fim_tokens(metadata: Metadata) -> dict[str, int]:
    """Map each role to its token, or return {} if the model lacks one of PRE, SUF and MID."""
    own = metadata.under("tokenizer.ggml.")
    vocabulary, found = own.texts("tokens", list[str]()), dict[str, int]()
    by_text = {text: token for token, text in enumerate(vocabulary) if text in _TEXTS}
    for role, (old_key, texts) in _ROLES.items():
        named = (own.integer(f"{key}_token_id", -1) for key in (f"fim_{role}", old_key))
        for token in *named, *(by_text.get(text, -1) for text in texts):
            if 0 <= token < len(vocabulary):
                found.setdefault(role, token)
    return found if found.keys() >= {"pre", "suf", "mid"} else {}


def infill_ids(
    infill: Infill, tokenizer: Tokenizer, fim: Mapping[str, int], room: int, limit: TokenLimit
) -> list[int]:
    """Fit `room` tokens. The other files give way first, then the text furthest from the cursor."""
    if not fim:
        raise HttpError(
            501, "This model has no fill-in-the-middle tokens; use a code model, or send no suffix."
        )

    def encode(text: str, controls: bool = False) -> list[int]:
        return tokenizer.encode_without_bos(text, controls=controls, limit=limit)

    prefix, suffix = encode(infill.prefix) + encode(infill.middle, controls=True), encode(infill.suffix)
    extra = [fim["rep"], *encode("myproject\n")] if "rep" in fim else []
    for name, text in infill.files:
        extra += [fim["sep"], *encode(f"{name}\n")] if "sep" in fim else encode("\n\n--- snippet ---\n\n")
        extra += encode(text)
        limit.check(len(extra))
    extra += [fim["sep"], *encode("filename\n")] if "sep" in fim else []

    room = max(room - 3 - len(tokenizer.bos_ids), 0)
    suffix = suffix[: max(room // 4, room - len(prefix))]
    prefix = _last(prefix, room - len(suffix))
    extra = _last(extra, room - len(suffix) - len(prefix))
    return [*extra, *tokenizer.bos_ids, fim["pre"], *prefix, fim["suf"], *suffix, fim["mid"]]


def _last(ids: list[int], count: int) -> list[int]:
    return ids[max(len(ids) - count, 0) :]
