"""Which layers keep their routed experts in host memory."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ringlet.config import EngineConfig
from ringlet.weights import WeightFile

EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(?:gate|up|down|gate_up)_exps\.weight")
TABLES = "token_embd.weight", "per_layer_token_embd.weight"  # These lie on the host beside any experts.


class HostExperts(NamedTuple):
    layers: frozenset[int] = frozenset()
    streamed: bool = True  # If true, the GPU has room for copies of them, and reads long prompts itself.


def moe_layers(file: WeightFile) -> list[int]:
    return sorted({int(match[1]) for match in map(EXPERTS.fullmatch, file.shapes) if match})


def asked_layers(file: WeightFile, config: EngineConfig) -> frozenset[int]:
    """Return the layers that `--n-cpu-moe` and `--override-tensor` name. Dense layers count as well."""
    matches = map(EXPERTS.fullmatch, _sent_to_host(file, config))
    first = (layer for layer in moe_layers(file) if layer < config.n_cpu_moe)
    return frozenset({*first, *(int(match[1]) for match in matches if match)})


def override_notes(file: WeightFile, config: EngineConfig) -> Iterator[str]:
    """Yield a note for each way in which the placement departs from `--override-tensor`."""
    sent = _sent_to_host(file, config)
    if others := [name for name in sent if "_exps." not in name and name not in TABLES]:
        yield f"-ot moves only routed experts, so {len(others)} other tensors stay, such as {others[0]}."
    layers = {match[1] for match in map(EXPERTS.fullmatch, sent) if match}
    matches = (match for match in map(EXPERTS.fullmatch, file.shapes) if match and match[1] in layers)
    if along := [match[0] for match in matches if match[0] not in sent]:
        yield f"A layer's experts move together, so -ot moves {len(along)} more tensors, such as {along[0]}."


def _sent_to_host(file: WeightFile, config: EngineConfig) -> list[str]:
    """Return the tensors whose first matching pattern names the CPU, as in llama.cpp."""

    def target(name: str) -> str:
        return next((to for pattern, to in config.override_tensor or () if pattern.search(name)), "")

    return [name for name in file.shapes if target(name).upper() in ("CPU", "CUDA_HOST", "ROCM_HOST")]
