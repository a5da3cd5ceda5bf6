"""Records what llama.cpp's samplers leave of seeded logits, for test_samplers.py.

    python -m tests.engine.their_samplers PATH/TO/libllama.so

The committed record is from build b9222.
"""

import ctypes as c
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from ringlet.engine import SamplingParams
from tests.support.scripted import VOCABULARY, write_scripted
from tests.support.vocabularies import END

RECORD, STEPS = Path(__file__).with_suffix(".json"), 24
PROMPT = list(b"abcab:abcabd\nabcabcabcaabbabcd") * 2
OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
CASES = {
    "typical": OFF | {"typical_p": 0.4},
    "sigma": OFF | {"top_n_sigma": 1.5},
    "xtc": {"xtc_probability": 1.0, "xtc_threshold": 0.08},
    "xtc kept": {"xtc_probability": 1.0, "xtc_threshold": 0.05, "min_keep": 6, "top_k": 8},
    "min_keep": {"top_p": 0.2, "min_p": 0.9, "typical_p": 0.1, "min_keep": 3},
    "dynamic": {"dynatemp_range": 0.9, "dynatemp_exponent": 1.5},
    "dry": OFF | {"dry_multiplier": 0.3, "dry_allowed_length": 1},
    "dry window": OFF | {"dry_multiplier": 0.8, "dry_base": 1.3, "dry_penalty_last_n": 9},
    "dry breakers": OFF
    | {"dry_multiplier": 0.5, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["ca", "d"]},
    "mirostat 1": {"mirostat": 1, "mirostat_tau": 2.0, "mirostat_eta": 0.3},
    "mirostat 2": {"mirostat": 2, "mirostat_tau": 3.0, "temperature": 1.3},
    "order": {"samplers": ["temperature", "min_p", "penalties", "top_k"], "top_k": 5, "repeat_penalty": 1.4},
    "infill": {"samplers": ["top_k", "infill"], "top_k": 4},
    "all": {"dry_multiplier": 0.4, "typical_p": 0.9, "xtc_probability": 1.0, "presence_penalty": 0.5},
}


def logits_at(step):
    """The letters of the prompt are likely, so that the reply repeats it."""
    logits = 1.5 * np.random.RandomState(step).standard_normal(VOCABULARY)
    logits[list(b"abc")] = logits[list(b"abc")] / 2 + 6.5
    logits[END] += 5 * (step % 6 == 5)
    return logits.astype(np.float32)


def summary(ids, logits):
    """Return the candidates' count, their entropy and their mean id."""
    ids, logits = ids[logits > -np.inf], logits[logits > -np.inf].astype(np.float64)
    logprobs = logits - np.logaddexp.reduce(logits)
    return [len(ids), round(-np.exp(logprobs) @ logprobs, 4), round(np.exp(logprobs) @ ids, 3)]


class _Array(c.Structure):
    _fields_ = ("data", c.c_void_p), ("size", c.c_size_t), ("selected", c.c_int64), ("sorted", c.c_bool)


class _ModelParams(c.Structure):
    _fields_ = (("opaque", c.c_uint64 * 32),)


class _Handle(c.c_void_p):
    """ctypes turns a plain `c_void_p` into an int, which it would pass on as 32 bits."""


def _samplers(call, vocabulary, p):
    f, keep, breakers = c.c_float, c.c_size_t(p.min_keep), [each.encode() for each in p.dry_sequence_breakers]
    dry = f(p.dry_multiplier), f(p.dry_base), p.dry_allowed_length, p.dry_penalty_last_n
    target, texts = (0, f(p.mirostat_tau), f(p.mirostat_eta)), (c.c_char_p * len(breakers))(*breakers)
    named = {
        "penalties": ("penalties", p.repeat_last_n, f(p.repeat_penalty), f(0), f(p.presence_penalty)),
        "dry": ("dry", vocabulary, 2048, *dry, texts, c.c_size_t(len(breakers))),
        "top_n_sigma": ("top_n_sigma", f(p.top_n_sigma)),
        "top_k": ("top_k", p.top_k),
        "typ_p": ("typical", f(p.typical_p), keep),
        "top_p": ("top_p", f(p.top_p), keep),
        "min_p": ("min_p", f(p.min_p), keep),
        "xtc": ("xtc", f(p.xtc_probability), f(p.xtc_threshold), keep, 0),
        "temperature": ("temp_ext", f(p.temperature), f(p.dynatemp_range), f(p.dynatemp_exponent)),
        "infill": ("infill", vocabulary),
    }
    chain = [
        [*map(named.get, p.samplers), ("dist", 0)],
        [("temp", f(p.temperature)), ("mirostat", VOCABULARY, *target, 100)],
        [("temp", f(p.temperature)), ("mirostat_v2", *target)],
    ][p.mirostat]
    return [call(f"sampler_init_{name}", *arguments) for name, *arguments in chain]


def _reply(call, samplers):
    tokens = PROMPT
    for step in range(STEPS):
        data = np.rec.fromarrays([np.arange(VOCABULARY), logits_at(step), np.zeros(VOCABULARY)], "i4,f4,f4")
        array = _Array(data.ctypes.data, VOCABULARY, -1, False)
        for sampler in samplers:
            for token in tokens:
                call("sampler_accept", sampler, token)
            call("sampler_apply", sampler, c.byref(array))
        left = data[(array.data - data.ctypes.data) // data.itemsize :][: array.size]
        tokens = [int(left.f0[array.selected])]
        yield [*tokens, *summary(left.f0, left.f1)]


def main(library):
    def call(name, *arguments, returns=_Handle):
        (function := getattr(llama, f"llama_{name}")).restype = returns
        return function(*arguments)

    llama = c.CDLL(library)
    call("backend_init")
    with tempfile.TemporaryDirectory() as folder:
        path = bytes(write_scripted(Path(folder, "model.gguf")))
        model = call("model_load_from_file", path, call("model_default_params", returns=_ModelParams))
    chains = (
        _samplers(call, call("model_get_vocab", model), SamplingParams(**case)) for case in CASES.values()
    )
    lines = (
        f'"{name}": {json.dumps([*_reply(call, each)])}' for name, each in zip(CASES, chains, strict=True)
    )
    RECORD.write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    main(sys.argv[1])
