"""What a user may set, as an argument of `load` or as a `RINGLET_*` variable. Private."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple, TypedDict

from ringlet.errors import InputError
from ringlet.progress import note
from ringlet.targets import TARGETS, Target

RULE_NAMES = (
    "merge_projections",
    "bias_into_attention",
    "add_into_norm",
    "head_norm_into_formula",
    "sink_into_formula",
    "sink_into_norm",
)
CACHE_TYPE_NAMES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
MOST_THREADS = 1024
SPEC_TYPES = {  # with llama.cpp's names
    "none": "none",
    "auto": "auto",
    **dict.fromkeys(
        ["lookup", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"], "lookup"
    ),
    **dict.fromkeys(["model", "draft-simple"], "model"),
    **dict.fromkeys(["mtp", "draft-mtp"], "mtp"),
    "draft-eagle3": "lacking",
}


@dataclass(frozen=True)
class Settings:
    matmul: Literal["auto", "packed", "blas"] = "auto"
    blas_min_batch: int | None = None  # None: the target's own
    blas_scratch_mib: int = 512
    max_tile: int = 0
    trace: bool = False
    no_fuse: frozenset[str] = frozenset()
    cache_type_k: str | None = None  # None: the device's own
    cache_type_v: str | None = None
    threads: int | None = None  # None: a thread for each core
    n_cpu_moe: int = 0  # the first layers whose routed experts stay on the CPU
    spec_type: str = "auto"
    spec_draft_n_max: int = 15
    model_draft: str | None = None


class SettingArguments(TypedDict, total=False):
    matmul: Literal["auto", "packed", "blas"] | None
    blas_min_batch: int | None
    blas_scratch_mib: int | None
    max_tile: int | None
    trace: bool | None
    no_fuse: str | Iterable[str] | None
    cache_type_k: str | None
    cache_type_v: str | None
    threads: int | None
    n_cpu_moe: int | None
    spec_type: str | None
    spec_draft_n_max: int | None
    model_draft: str | os.PathLike[str] | None


class Parser(NamedTuple):
    parse: Callable[[Any], Any]  # takes text or a value; raises KeyError, TypeError or ValueError
    expected: str


def _one_of(choices: Mapping[str, object]) -> Parser:
    *others, last = choices
    return Parser(lambda value: choices[str(value).strip().lower()], f"{', '.join(others)} or {last}")


def _positive(value: object) -> int:
    if (number := int(str(value))) < 1:
        raise ValueError
    return number


def _count(value: object) -> int:
    if (number := int(str(value))) < 0:
        raise ValueError
    return number


def _thread_count(value: object) -> int:
    if (number := _positive(value)) > MOST_THREADS:
        raise ValueError
    return number


def _rules(value: str | Iterable[str]) -> frozenset[str]:
    names = frozenset(value.replace(",", " ").split() if isinstance(value, str) else value)
    if not names <= {"all", *RULE_NAMES}:
        raise ValueError
    return frozenset(RULE_NAMES) if "all" in names else names


PARSERS = {
    "matmul": _one_of({name: name for name in ("auto", "packed", "blas")}),
    "blas_min_batch": Parser(_positive, "a positive whole number of tokens"),
    "blas_scratch_mib": Parser(_positive, "a positive whole number of MiB"),
    "max_tile": _one_of({str(tokens): tokens for tokens in (0, 32, 64, 96, 128)}),
    "trace": _one_of({"0": False, "1": True, "false": False, "true": True}),
    "no_fuse": Parser(_rules, f"all, or some of {', '.join(RULE_NAMES)}"),
    "cache_type_k": _one_of({name: name for name in CACHE_TYPE_NAMES}),
    "cache_type_v": _one_of({name: name for name in CACHE_TYPE_NAMES}),
    "threads": Parser(_thread_count, f"a whole number from 1 to {MOST_THREADS}"),
    "n_cpu_moe": Parser(_count, "a whole number of layers, 0 or more"),
    "spec_type": _one_of(SPEC_TYPES),
    "spec_draft_n_max": Parser(_count, "a whole number of tokens, 0 or more"),
    "model_draft": Parser(os.fspath, "a model's path or name"),
}


def read_settings(arguments: Mapping[str, object] | None = None) -> Settings:
    """An argument beats its variable, unless it is None. An invalid argument is an error."""
    given = {}
    for name, value in (arguments or {}).items():
        if name not in PARSERS:
            raise InputError(f"There is no setting {name!r}; use {', '.join(PARSERS)}.")
        if value is not None:
            try:
                given[name] = PARSERS[name].parse(value)
            except (KeyError, TypeError, ValueError):
                raise InputError(f"{name} cannot be {value!r}; give {PARSERS[name].expected}.") from None
    return replace(_from_variables(), **given)


@cache
def imitated_target() -> Target | None:
    """Whose choices the GPU takes in place of its own. It shapes compiled code, so it holds for a process."""
    target: Target | None = _read_variable("imitate", _one_of(TARGETS))
    return target


@cache
def _from_variables() -> Settings:
    values = {name: _read_variable(name, parser) for name, parser in PARSERS.items()}
    return Settings(**{name: value for name, value in values.items() if value is not None})


def _read_variable(name: str, parser: Parser) -> Any:
    variable = f"RINGLET_{name.upper()}"
    if text := os.environ.get(variable):
        try:
            return parser.parse(text)
        except (KeyError, ValueError):
            note(f"Warning: {variable} cannot be {text!r}, so its default is used; give {parser.expected}.")
    return None
