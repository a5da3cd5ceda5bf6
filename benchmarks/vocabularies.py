"""Holds the tokenizers to llama.cpp's own vocabulary tests, and times them on a megabyte.

    python benchmarks/vocabularies.py llama.cpp/models

Each ggml-vocab-NAME.gguf there has its texts in NAME.gguf.inp, and a line of ids for each in NAME.gguf.out.
"""

import argparse
import sys
import sysconfig
import time
from pathlib import Path

import ringlet

SEPARATOR = "\n__ggml_vocab_test__\n"
MEGABYTE = 1_000_000


def cases(vocabulary: Path) -> list[tuple[str, list[int]]]:
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{vocabulary}.out").read_text().splitlines()
    return [(text, [*map(int, line.split())]) for text, line in zip(texts, lines, strict=True)]


def mixed_text() -> str:
    """Prose and code that every machine has: Python's own library."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    return "".join(source.read_text(encoding="utf-8") for source in sources)[:MEGABYTE]


def seconds(tokenizer: ringlet.Tokenizer, text: str) -> float:
    start = time.process_time()
    tokenizer.encode(text)
    return (time.process_time() - start) * MEGABYTE / len(text.encode())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the models folder of llama.cpp's source")
    parser.add_argument("--time", action="store_true", help="also time a megabyte of text, and of one letter")
    arguments = parser.parse_args()
    vocabularies = [texts.with_suffix("") for texts in sorted(arguments.folder.glob("ggml-vocab-*.gguf.inp"))]
    if not vocabularies:
        parser.error(f"{arguments.folder} holds no ggml-vocab-*.gguf.inp")
    failures = 0
    for vocabulary in vocabularies:
        name = vocabulary.stem.removeprefix("ggml-vocab-").ljust(15)
        try:
            tokenizer = ringlet.load_tokenizer(vocabulary)
        except ringlet.ModelError as refusal:
            print(name, "refused:", str(refusal).partition(". ")[0])
            continue
        known = cases(vocabulary)
        lossy = "bert" in name  # WordPiece drops case, accents and spacing
        wrong = [text for text, ids in known if tokenizer.encode(text) != ids]
        wrong += [text for text, ids in known if not lossy and tokenizer.decode(ids) != text]
        failures += len(wrong)
        line = f"{name} {len(known) - len(wrong)} of {len(known)} equal"
        if arguments.time:
            text, letter = seconds(tokenizer, mixed_text()), seconds(tokenizer, "a" * MEGABYTE)
            line += f"; a megabyte of text {text:.2f} s, of one letter {letter:.2f} s"
        print(line, *(f"\n  differs: {text!r}" for text in wrong), flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
