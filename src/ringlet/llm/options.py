"""Generation options. Sampling values come from the call, else the GGUF file, else llama.cpp's defaults."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypedDict, cast

from ringlet.engine import SamplingParams
from ringlet.engine.core.params import MAX_BIAS
from ringlet.engine.core.sampler_names import known_samplers, parse_samplers
from ringlet.errors import InputError
from ringlet.gguf import Metadata
from ringlet.progress import note
from ringlet.text import ChatOptions

MAX_LORA_SCALE = 1000


class EngineOptions(TypedDict, total=False):
    """The further arguments of `load`, for type checkers. A test holds its keys to `EngineConfig`'s."""

    threads: int | None
    cache_type_k: str | None
    cache_type_v: str | None
    matmul: str | None
    blas_min_batch: int | None
    blas_scratch_mib: int | None
    max_tile: int | None
    trace: bool | None
    no_fuse: str | Iterable[str] | None
    webgpu_disable: str | Iterable[str] | None
    webgpu_memory_mib: int | None
    n_cpu_moe: int | None
    override_tensor: str | None
    moe_cache_mib: int | None
    spec_type: str | None
    spec_draft_n_max: int | None
    model_draft: str | os.PathLike[str] | None
    mmproj: str | os.PathLike[str] | None
    no_mmproj: bool | None
    image_min_tokens: int | None
    image_max_tokens: int | None
    max_num_seqs: int | None
    max_prefill_tokens: int | None
    cache_ram: int | None
    kv_offload: bool | None
    cache_dir: str | os.PathLike[str] | None
    cache_disk: int | None
    rope_scaling: str | None
    rope_scale: float | None
    rope_freq_base: float | None
    yarn_orig_ctx: int | None
    pooling: str | None
    override_kv: str | Mapping[str, object] | None


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`. None leaves an option unset."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    stop_token_ids: Sequence[int] | None
    cache_prompt: bool | None
    lora_scales: Mapping[int, float] | None
    typical_p: float | None
    top_n_sigma: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    min_keep: int | None
    samplers: str | Sequence[str] | None


class ChatCallOptions(Options, ChatOptions, total=False):
    """The keyword arguments of `chat`."""


@dataclass(frozen=True)
class GenerationParams:
    sampling: SamplingParams
    max_tokens: int | None
    stops: tuple[str, ...]
    cache_prompt: bool = False
    stop_token_ids: frozenset[int] = frozenset()  # These end a reply, beside the model's own end tokens.
    ignore_eos: bool = False
    lora_scales: tuple[float, ...] = ()  # one for each adapter


def recommended_options(metadata: Metadata) -> Options:
    """Return the sampling defaults that the file stores under `general.sampling.`."""
    own = metadata.under("general.sampling.")
    fractions = {
        "temp": "temperature",
        "top_p": "top_p",
        "min_p": "min_p",
        "penalty_repeat": "repeat_penalty",
        **{name: name for name in ("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")},
    }
    counts = {"top_k": "top_k", "penalty_last_n": "repeat_last_n", "mirostat": "mirostat"}
    options: dict[str, object] = {option: own.number(key) for key, option in fractions.items() if key in own}
    options |= {option: own.integer(key) for key, option in counts.items() if key in own}
    if "sequence" in own:
        options["samplers"] = supported_samplers(own.text("sequence"))
    return cast(Options, options)


def supported_samplers(order: str) -> list[str]:
    """Parse an order from a file or a flag, which may name samplers that only llama.cpp has."""
    known, unknown = known_samplers(order)
    if unknown:
        note(f"Warning: Ringlet has no sampler {', '.join(map(repr, unknown))}, so it is left out.")
    return known


def resolve_options(
    *layers: Options, end_tokens: Iterable[int] = (), lora_scales: tuple[float, ...] = ()
) -> GenerationParams:
    """Merge and validate the options. Later layers override earlier ones.

    `ignore_eos` bans `end_tokens`. `lora_scales` applies unless a layer chooses others.
    """
    chosen: dict[str, Any] = {}
    for layer in layers:
        if unknown := layer.keys() - Options.__optional_keys__:
            raise TypeError(f"Unknown option {min(unknown)!r}. Use: {', '.join(Options.__annotations__)}.")
        chosen |= {name: value for name, value in layer.items() if value is not None}
    max_tokens, stops = chosen.pop("max_tokens", None), _stops(chosen.pop("stop", ()))
    cache_prompt = bool(chosen.pop("cache_prompt", False))
    ignore_eos, stop_ids = chosen.pop("ignore_eos", False), chosen.pop("stop_token_ids", ())
    if not isinstance(stop_ids, Sequence) or not all(isinstance(token, int) for token in stop_ids):
        raise InputError("stop_token_ids must be a list of token ids.")
    if "lora_scales" in chosen:
        lora_scales = resolve_lora_scales(chosen.pop("lora_scales"), len(lora_scales))
    if isinstance(chosen.get("samplers"), str | list | tuple):
        chosen["samplers"] = parse_samplers(chosen["samplers"])
    sampling = banning(SamplingParams(**chosen), end_tokens if ignore_eos else ())
    return GenerationParams(
        sampling, max_tokens, stops, cache_prompt, frozenset(stop_ids), bool(ignore_eos), lora_scales
    )


def resolve_lora_scales(chosen: Mapping[int, float], adapters: int) -> tuple[float, ...]:
    """Return a scale for each adapter. One that `chosen` leaves out gets 0, as in llama-server."""
    if not isinstance(chosen, Mapping):
        raise InputError("lora_scales must map the ids of adapters to their scales.")
    for id, scale in chosen.items():
        if id not in range(adapters):
            remedy = f"ids run from 0 to {adapters - 1}" if adapters else "load one with --lora"
            raise InputError(f"There is no adapter {id!r}; {remedy}.")
        if not (isinstance(scale, Real) and abs(scale) <= MAX_LORA_SCALE):
            raise InputError(f"An adapter's scale cannot be {scale!r}; keep it within ±{MAX_LORA_SCALE}.")
    return tuple(float(chosen.get(id, 0)) for id in range(adapters))


def banning(sampling: SamplingParams, tokens: Iterable[int]) -> SamplingParams:
    bans = dict.fromkeys(tokens, -MAX_BIAS)
    return replace(sampling, logit_bias={**sampling.logit_bias, **bans}) if bans else sampling


def split_options(options: ChatCallOptions) -> tuple[Options, ChatOptions]:
    chat = {name: value for name, value in options.items() if name in ChatOptions.__optional_keys__}
    sampling = {name: value for name, value in options.items() if name not in chat}
    return cast(Options, sampling), cast(ChatOptions, chat)


def _stops(value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"stop is {value!r}. Give a string or a list of strings, none of them empty.")
    return tuple(stops)
