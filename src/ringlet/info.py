"""Describes a GGUF file and the memory that it needs, without loading its weights. Private."""

import math
from collections.abc import Iterator

from ringlet.backends.base import Backend
from ringlet.config import EngineConfig
from ringlet.engine.planning.budget import MIN_STEP_TOKENS, Usage, has_room
from ringlet.engine.planning.plan import Plan
from ringlet.errors import ModelError
from ringlet.graph.ops.state import count_pages
from ringlet.projector import open_projector
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile

Fact = tuple[str, str]  # (label, value); the label is empty on a list's continuation lines


def describe(file: WeightFile, backend: Backend, config: EngineConfig, context: int | None) -> Iterator[Fact]:
    """Yield the rows of `ringlet info`. For a model that cannot run, the last row gives the reason."""
    size = _size(sum(part.size for part in file.parts))
    yield "file", f"{file.path.name}, {size}" + f" in {len(file.parts)} parts" * (len(file.parts) > 1)
    if name := file.metadata.text("general.name", ""):
        yield "name", name
    yield "architecture", file.architecture
    yield from _types(file)
    yield "rotation", _rotation(file)
    try:
        yield "tokenizer", str(tokenizer := Tokenizer(file.metadata))
        yield "chat template", "yes" if file.metadata.text("tokenizer.chat_template", "") else "none"
        if sight := open_projector(file, tokenizer.vocabulary, config):
            file.projector, _ = sight
        plan = Plan(file, backend, config)
    except ModelError as refusal:
        yield "cannot run", str(refusal)
        return
    yield "layers", str(plan.depth)
    yield "trained context", f"{plan.trained_context:,} tokens"
    yield from _memory(plan, context or plan.trained_context)


def _types(file: WeightFile) -> Iterator[Fact]:
    def amount(names: list[str]) -> tuple[int, int]:
        counts = {name: math.prod(file.shapes[name]) for name in names}
        return sum(file.types[name].nbytes(count) for name, count in counts.items()), sum(counts.values())

    nbytes, weights = amount(list(file.shapes))
    yield "weights", f"{weights:,}, at {8 * nbytes / weights:.2f} bits each" if weights else "none"
    by_type: dict[str, list[str]] = {}
    for name, weight_type in file.types.items():
        by_type.setdefault(weight_type.name, []).append(name)
    for place, (kind, names) in enumerate(sorted(by_type.items(), key=lambda x: amount(x[1]), reverse=True)):
        yield "" if place else "types", f"{kind}: {len(names)} of the tensors, {_size(amount(names)[0])}"


def _rotation(file: WeightFile) -> str:
    rotations = [rotation for name in file.shapes if (rotation := file.rotation(name))]
    if not rotations:
        return "none"
    signs = "with" if rotations[0].signs else "without"
    return f"Hadamard in blocks of {rotations[0].block}, {signs} signs, on {len(rotations)} of the tensors"


def _memory(plan: Plan, context: int) -> Iterator[Fact]:
    """Yield the minimum memory for `context` tokens: one sequence, at the smallest prefill size."""
    (stage,) = plan.stages
    usage = Usage.of(stage, count_pages(context), 1, MIN_STEP_TOKENS)
    verdict = "fits" if has_room(stage, context, None) else "does not fit"
    yield "memory", f"{_size(sum(usage))} for a context of {context:,} tokens"
    yield "", f"weights: {_size(usage.weights)}"
    yield "", f"KV cache: {_size(usage.kv_cache)}"
    if usage.states:
        yield "", f"recurrent state: {_size(usage.states)}"
    if usage.vision:
        yield "", f"pictures: {_size(usage.vision)}"
    yield "", f"working: {_size(usage.activations + usage.scratch + usage.reserve)}"
    yield "", f"{verdict} the {stage.name}, which has {_size(stage.free_bytes)} free"


def _size(nbytes: int) -> str:
    unit, name = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
    return f"{nbytes / unit:,.2f} {name}"
