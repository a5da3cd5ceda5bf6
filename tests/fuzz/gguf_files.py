"""Damages GGUF headers at random. Each file must open, or be refused in one line, and quickly.

    python -m tests.fuzz.gguf_files [SECONDS [SEED]]

Opening covers the container, the tensors, the tokenizer and the model's trace. A failing file is kept.
"""

import contextlib
import faulthandler
import io
import random
import resource
import shutil
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import convert
from ringlet.errors import RingletError
from ringlet.gguf import GGUFFile
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile
from tests.support.checkpoints import save_checkpoint, tiny_model
from tests.support.engines import new_plan
from tests.support.model_files import rewritten
from tests.support.vocabularies import sentencepiece

MAX_EXTRA_BYTES, MAX_FILE_SECONDS = 1 << 30, 20
MODELS = {"llama3": 32, "qwen35moe": 32, "gemma3": None, "phi3-long": None, "gpt-oss": None}  # with rotations
ODD_VALUES = [
    *(None, "", "a", True, [], ["a"], 0, 1, 3, 2**31, np.int32(-1), np.uint64(2**63)),
    *(np.float32(x) for x in (0, -1, 1e-40, 3e38, "nan", "inf")),
    *(np.array(x) for x in ([], [0], [-1, 2**40], [0.5, np.nan], [True, False])),
]
OPTIONAL_KEYS = [
    *(f"tokenizer.ggml.{key}" for key in ("lstrip_token_ids", "eos_token_ids", "prepend_scheme")),
    *("general.name", "split.count", "split.no"),
]


def sound_files(folder):
    paths = [folder / f"{name}.gguf" for name in MODELS]
    for path, (name, rotate) in zip(paths, MODELS.items(), strict=True):
        convert(save_checkpoint(tiny_model(name), folder / name), path, type="Q4_0", rotate=rotate)
    renamed = {key.replace("gpt-oss", "gptoss"): x for key, x in GGUFFile(paths[-1]).metadata.items()}
    ollama = rewritten(paths[-1], folder / "ollama.gguf", renamed | {"general.architecture": "gptoss"})
    return [*paths, ollama, rewritten(paths[0], folder / "pieces.gguf", sentencepiece({"▁a": -1.0}))]


def damage(sound, target, rng):
    file = GGUFFile(sound)
    if rng.random() < 0.5:
        keys = rng.sample([*file.metadata, *OPTIONAL_KEYS], rng.randint(1, 2))
        rewritten(sound, target, {key: rng.choice(ODD_VALUES) for key in keys})
        return
    content, end = bytearray(sound.read_bytes()), min(record.start for record in file.tensors.values())
    for _ in range(rng.randint(1, 3)):
        place, other = rng.randrange(end), rng.randrange(end)
        power = struct.pack("<Q", (1 << rng.randrange(64)) - rng.randrange(2))
        junk = rng.choice([rng.randbytes(1), bytes(4), power, content[other : other + rng.randrange(64)]])
        content[place : place + (len(junk) if rng.random() < 0.9 else rng.randrange(16))] = junk
    target.write_bytes(content if rng.random() < 0.95 else content[: rng.randrange(2 * end)])


def opens(path):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            file = WeightFile(path)
            tokenizer = Tokenizer(file.metadata)
            tokenizer.decode(tokenizer.encode("a b<|im_end|> é"))
            new_plan(file, REFERENCE)
    except RingletError as error:
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 1000, error
        return False
    return True


def main(seconds=60, seed=None):
    seed, folder = random.getrandbits(32) if seed is None else seed, Path(tempfile.mkdtemp())
    sound, target, rng, outcomes = sound_files(folder), folder / "damaged.gguf", random.Random(seed), []
    assert all(map(opens, sound))
    print(f"Seed {seed}. After a failure the file is {target}.", flush=True)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_EXTRA_BYTES,) * 2)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        damage(rng.choice(sound), target, rng)
        faulthandler.dump_traceback_later(MAX_FILE_SECONDS, exit=True)
        outcomes.append(opens(target))
    faulthandler.cancel_dump_traceback_later()
    shutil.rmtree(folder)
    print(f"Of {len(outcomes):,} damaged files {sum(outcomes):,} opened, and the rest were refused.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
