"""Every engine option. The flags, the `RINGLET_*` variables and `load()`'s arguments derive from these."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Literal, NamedTuple, Self

from ringlet.errors import InputError
from ringlet.progress import note

HORIZONTAL_FUSION = "horizontal"  # This rule fuses a GPU's launches, and the others rewrite the graph.
FUSION_RULES = (
    "merge_projections",
    "rope_into_attention",
    "head_norm_into_attention",
    "bias_into_attention",
    "conv_into_delta_rule",
    "add_into_norm",
    "head_norm_into_formula",
    "sink_into_formula",
    "sink_into_norm",
    HORIZONTAL_FUSION,
)
CACHE_TYPE_NAMES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
WEBGPU_FEATURES = ("subgroups", "f16", "int8")
MAX_THREADS = 1024
SPEC_TYPES = {  # The other spellings are llama.cpp's.
    "none": "none",
    "auto": "auto",
    **dict.fromkeys(
        ["lookup", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"], "lookup"
    ),
    **dict.fromkeys(["model", "draft-simple"], "model"),
    **dict.fromkeys(["mtp", "draft-mtp"], "mtp"),
    "draft-eagle3": "unsupported",
}


class Parser(NamedTuple):
    parse: Callable[[Any], Any]  # This takes text or a value, and raises KeyError, TypeError or ValueError.
    expected: str
    bounds: tuple[int, int | None] | None = None  # Only whole numbers have bounds.


class Option(NamedTuple):
    """How users set one field. An option with no `flags` is not on the command line."""

    parser: Parser
    help: str
    flags: tuple[str, ...]
    metavar: str
    has_variable: bool
    repeats: bool  # The values of a repeated flag are joined by commas.

    def parse(self, name: str, value: object) -> Any:
        """Parse a value that the user gave under `name`, or raise `InputError`."""
        try:
            return self.parser.parse(value)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{name} cannot be {value!r}; give {self.parser.expected}.") from None


def _option(
    default: Any, parser: Parser, help: str, flags: str = "", *, variable: bool = True, repeats: bool = False
) -> Any:
    """Declare a field. `flags` is as in a usage line: `-t --threads N`, or a lone switch."""
    *names, metavar = flags.split() + [""] * (flags.count(" ") == 0)
    return field(
        default=default, metadata={"option": Option(parser, help, tuple(names), metavar, variable, repeats)}
    )


def _one_of(choices: Iterable[object] | Mapping[str, object]) -> Parser:
    table = choices if isinstance(choices, Mapping) else {str(choice): choice for choice in choices}
    *others, last = table
    return Parser(lambda value: table[str(value).strip().lower()], f"{', '.join(others)} or {last}")


def _integer(low: int, expected: str, high: int | None = None) -> Parser:
    def parse(value: object) -> int:
        if not low <= (number := int(str(value))) <= (high or math.inf):
            raise ValueError
        return number

    return Parser(parse, expected, (low, high))


def _some_of(choices: tuple[str, ...]) -> Parser:
    def parse(value: str | Iterable[str]) -> frozenset[str]:
        names = frozenset(value.replace(",", " ").split() if isinstance(value, str) else value)
        if not names <= {"all", *choices}:
            raise ValueError
        return frozenset(choices) if "all" in names else names

    return Parser(parse, f"all, or some of {', '.join(choices)}")


def _above(low: float) -> Parser:
    def parse(value: object) -> float:
        if not low < (number := float(str(value))) < math.inf:
            raise ValueError
        return number

    return Parser(parse, f"a number above {low}")


def _overrides(value: str | Mapping[str, object]) -> dict[str, object]:
    """Parse llama.cpp's `KEY=TYPE:VALUE,...`. A comma that no such entry follows is part of a value."""
    if not isinstance(value, str):
        if not all(isinstance(each, int | float | str) for each in dict(value).values()):
            raise ValueError
        return dict(value)
    kinds: dict[str, Callable[[str], object]] = {
        "int": int,
        "float": float,
        "bool": _BOOLEAN.parse,
        "str": str,
    }
    overrides = {}
    for entry in re.split(r",\s*(?=[^\s,=]+=\w+:)", value):
        key, typed = entry.split("=", 1)
        kind, text = typed.split(":", 1)
        overrides[key.strip()] = kinds[kind](text)
    return overrides


def _tensor_patterns(value: str) -> tuple[tuple[re.Pattern[str], str], ...]:
    """Parse llama.cpp's `REGEX=BUFFER,...`. A comma that follows no buffer is part of a pattern."""
    *entries, rest = re.split(r"=\s*(\w+)\s*(?:[,;]\s*|$)", str.strip(value))
    if rest or not entries:
        raise ValueError
    try:
        return tuple(zip(map(re.compile, entries[::2]), entries[1::2], strict=True))
    except re.error:
        raise ValueError from None


_BOOLEAN = _one_of({"0": False, "1": True, "false": False, "true": True})
_TOKENS = _integer(1, "a positive whole number of tokens")
_PICTURE_TOKENS = _integer(1, "a whole number from 1 to 16384", 16384)
_LAYERS = _integer(0, "a whole number of layers, 0 or more")
_CACHE_TYPE = _one_of(CACHE_TYPE_NAMES)


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    """The options that a back end reads. None leaves the choice to it."""

    threads: int | None = _option(
        None,
        _integer(1, f"a whole number from 1 to {MAX_THREADS}", MAX_THREADS),
        "Threads for the CPU's kernels.  [default: one for each core]",
        "-t --threads N",
    )
    cache_type_k: str | None = _option(
        None,
        _CACHE_TYPE,
        f"Type of the keys in the KV cache: {_CACHE_TYPE.expected}.  [default: f16]",
        "-ctk --cache-type-k TYPE",
    )
    cache_type_v: str | None = _option(
        None,
        _CACHE_TYPE,
        f"Type of the values in the KV cache: {_CACHE_TYPE.expected}.  [default: f16]",
        "-ctv --cache-type-v TYPE",
    )
    matmul: Literal["auto", "fp16", "packed", "blas", "all-int8"] = _option(
        "auto",
        _one_of(["auto", "fp16", "packed", "blas", "all-int8"]),
        "The methods of a GPU's matmul.",
    )
    blas_min_batch: int | None = _option(None, _TOKENS, "Tokens from which a GPU's matmul uses BLAS.")
    blas_scratch_mib: int = _option(
        512, _integer(1, "a positive whole number of MiB"), "Memory for the operands of one BLAS call."
    )
    max_tile: int = _option(0, _one_of([0, 32, 64, 96, 128]), "Maximum tokens in a tile of the GPU's matmul.")
    trace: bool = _option(False, _BOOLEAN, "Print the method that each matmul takes.")
    no_fuse: frozenset[str] = _option(frozenset(), _some_of(FUSION_RULES), "Fusion rules to switch off.")
    webgpu_disable: frozenset[str] = _option(
        frozenset(), _some_of(WEBGPU_FEATURES), "Features of a WebGPU adapter to leave unused."
    )
    webgpu_memory_mib: int | None = _option(
        None, _integer(1, "a positive whole number of MiB"), "Memory that a GPU may take under WebGPU."
    )


@dataclass(frozen=True, kw_only=True)
class EngineConfig(KernelConfig):
    """The engine's options. Build them from user input with `parse`; the constructor checks nothing."""

    device: str = _option(
        "auto",
        Parser(lambda value: str(value).replace("cpu:0", "cpu"), ""),  # This also takes a torch.device.
        "Device to run on: auto, cpu, cuda, cuda:N, webgpu or webgpu:N.",
        "--device DEVICE",
        variable=False,
    )
    context: int | None = _option(
        None,
        _TOKENS,
        "Tokens of context, prompt and reply together.  [default: what fits]",
        "-c --context N",
        variable=False,
    )
    gpu_layers: int | None = _option(
        None,
        _LAYERS,
        "Layers to run on the GPU. The others run on the CPU.  [default: what fits]",
        "-ngl --gpu-layers N",
        variable=False,
    )
    n_cpu_moe: int = _option(
        0,
        _LAYERS,
        "Keep the experts of the first N layers in host memory.  [default: those that do not fit]",
        "-ncmoe --n-cpu-moe N",
    )
    override_tensor: tuple[tuple[re.Pattern[str], str], ...] | None = _option(
        None,
        Parser(_tensor_patterns, "REGEX=CPU, such as exps=CPU"),
        "Keep in host memory the experts whose tensors match. Repeats.",
        "-ot --override-tensor REGEX=CPU",
        variable=False,
        repeats=True,
    )
    moe_cache_mib: int = _option(
        0,
        _integer(0, "a whole number of MiB, 0 or more"),
        "GPU memory for the experts in host memory that tokens choose most.",
        "--moe-cache-mib MIB",
        variable=False,
    )
    spec_type: str = _option(
        "auto",
        _one_of(SPEC_TYPES),
        "Method of speculative decoding: none, mtp, lookup or model.  [default: mtp, else lookup]",
        "--spec-type TYPE",
    )
    spec_draft_n_max: int = _option(
        15,
        _integer(0, "a whole number of tokens, 0 or more"),
        "Maximum draft tokens in a step of speculative decoding.  [default: 15]",
        "--spec-draft-n-max N",
    )
    model_draft: str | None = _option(
        None,
        Parser(os.fspath, "a model's path or name"),
        "A small model that proposes draft tokens for speculative decoding.",
        "-md --model-draft MODEL",
    )
    mmproj: str | None = _option(
        None,
        Parser(os.fspath, "a projector's path, or owner/repo/FILE.gguf"),
        "The projector with which the model sees pictures.  [default: the one beside the model]",
        "-mm --mmproj FILE",
        variable=False,
    )
    no_mmproj: bool = _option(False, _BOOLEAN, "Run without a projector.", "--no-mmproj", variable=False)
    image_min_tokens: int | None = _option(
        None,
        _PICTURE_TOKENS,
        "Scale a picture up to this many tokens.  [default: the projector's]",
        "--image-min-tokens N",
        variable=False,
    )
    image_max_tokens: int | None = _option(
        None,
        _PICTURE_TOKENS,
        "Scale a picture down to this many tokens.  [default: the projector's, at most 4096]",
        "--image-max-tokens N",
        variable=False,
    )
    max_num_seqs: int | None = _option(
        None,
        _integer(1, "a whole number from 1 to 256", 256),
        "Maximum requests that run at once.  [default: what fits, up to 32]",
        "-np --parallel N",
        variable=False,
    )
    max_prefill_tokens: int | None = _option(
        None,
        _TOKENS,
        "Maximum prompt tokens in a step, rounded down to a power of two, but at least 128.",
        "-b --batch-size N",
        variable=False,
    )
    cache_ram: int | None = _option(
        None,
        _integer(-1, "a whole number of MiB, or -1"),
        "Host memory for the prefix cache; -1 takes 3/4 of what is free.",
        "--cache-ram MIB",
        variable=False,
    )
    kv_offload: bool = _option(
        False, _BOOLEAN, "Keep evicted pages of the KV cache in host memory.", variable=False
    )
    cache_dir: str | None = _option(
        None,
        Parser(os.fspath, "a folder's path"),
        "A folder in which the prefix cache outlives the process.",
        "--cache-dir DIR",
        variable=False,
    )
    cache_disk: int = _option(
        16384,
        _integer(1, "a positive whole number of MiB"),
        "Disk space for --cache-dir.",
        "--cache-disk MIB",
        variable=False,
    )
    rope_scaling: str | None = _option(
        None,
        _one_of(["none", "linear", "yarn"]),
        "Method of RoPE scaling: none, linear or yarn.  [default: the file's]",
        "--rope-scaling METHOD",
        variable=False,
    )
    rope_scale: float | None = _option(
        None,
        _above(0),
        "Factor by which RoPE scaling stretches the context.  [default: the file's]",
        "--rope-scale X",
        variable=False,
    )
    rope_freq_base: float | None = _option(
        None, _above(1), "RoPE's base frequency.  [default: the file's]", "--rope-freq-base X", variable=False
    )
    yarn_orig_ctx: int | None = _option(
        None,
        _TOKENS,
        "The context that YaRN stretches.  [default: the file's]",
        "--yarn-orig-ctx N",
        variable=False,
    )
    pooling: str | None = _option(
        None,
        _one_of(["none", "mean", "cls", "last", "rank"]),
        "Pooling of an embedding model: mean, cls or last.  [default: the file's]",
        "--pooling METHOD",
        variable=False,
    )
    override_kv: Mapping[str, object] | None = _option(
        None,
        Parser(_overrides, "KEY=TYPE:VALUE, where TYPE is int, float, bool or str"),
        "Replace keys of the file's metadata. TYPE is int, float, bool or str. Repeats.",
        "--override-kv KEY=TYPE:VALUE",
        variable=False,
        repeats=True,
    )
    # Another machine parses these again, so that its own variables fill in what the user left out.
    arguments: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def parse(cls, **arguments: object) -> Self:
        """Parse arguments over the `RINGLET_*` variables. None is skipped; bad ones raise `InputError`."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if unknown := arguments.keys() - OPTIONS.keys():
            raise InputError(f"There is no setting {min(unknown)!r}; use {', '.join(OPTIONS)}.")
        values = _from_variables() | {name: OPTIONS[name].parse(name, value) for name, value in given.items()}
        return cls(**values, arguments=given)

    def updated(self, **arguments: object) -> Self:
        """Parse the user's arguments again, on this machine, with these on top."""
        return self.parse(**{**self.arguments, **arguments})


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(EngineConfig) if f.metadata}


def read_variable(name: str, choices: Mapping[str, object] | Parser) -> Any:
    """Parse `RINGLET_<NAME>`. Return None if it is unset or, after a warning, if it is invalid."""
    variable, parser = f"RINGLET_{name.upper()}", choices if isinstance(choices, Parser) else _one_of(choices)
    if text := os.environ.get(variable):
        try:
            return parser.parse(text)
        except (KeyError, ValueError):
            note(f"Warning: {variable} cannot be {text!r}, so its default is used; give {parser.expected}.")
    return None


@cache
def _from_variables() -> dict[str, Any]:
    values = {name: read_variable(name, o.parser) for name, o in OPTIONS.items() if o.has_variable}
    return {name: value for name, value in values.items() if value is not None}
