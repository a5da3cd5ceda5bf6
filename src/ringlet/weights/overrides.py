"""Applies `override_kv`, `pooling` and the RoPE options to a file's metadata."""

from ringlet.config import EngineConfig
from ringlet.gguf import Metadata
from ringlet.progress import note

POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3, "rank": 4}  # GGUF's values for llama.cpp's names


def overridden(metadata: Metadata, config: EngineConfig) -> Metadata:
    given = dict(config.override_kv or {})
    if added := [key for key in given if key not in metadata]:
        note(f"The file has no {', '.join(added)} to override, so that is added.")
    metadata = Metadata({**metadata, **given}, source="The overridden metadata") if given else metadata
    prefix = f"{metadata.text('general.architecture')}."
    keys = metadata.under(prefix)
    changes = {prefix + key: x for key, x in (_rope_keys(keys, config) | _pooling_key(keys, config)).items()}
    return Metadata({**metadata, **changes}) if changes else metadata


def _pooling_key(keys: Metadata, config: EngineConfig) -> dict[str, object]:
    if not config.pooling:
        return {}
    pools = keys.integer("pooling_type", 0) or not keys.flag("attention.causal", True)
    if pools and config.pooling in POOLING_TYPES:
        return {"pooling_type": POOLING_TYPES[config.pooling]}
    cause = "Ringlet gives one vector for each text" if pools else "This model generates text"
    note(f"{cause}, so --pooling {config.pooling} has no effect.")
    return {}


def _rope_keys(keys: Metadata, config: EngineConfig) -> dict[str, object]:
    values: dict[str, object] = {
        "rope.freq_base": config.rope_freq_base,
        "rope.scaling.type": config.rope_scaling,
        "rope.scaling.factor": config.rope_scale,
        "rope.scaling.original_context_length": config.yarn_orig_ctx,
    }
    if config.rope_scale:
        method = config.rope_scaling or ("yarn" if keys.get("rope.scaling.type") == "yarn" else "linear")
        values["rope.scaling.type"] = method
        if method == "yarn":  # As in llama.cpp, the default context grows with the factor.
            original = config.yarn_orig_ctx or keys.integer("rope.scaling.original_context_length", 0)
            values["rope.scaling.original_context_length"] = original = original or keys.integer(
                "context_length"
            )
            values["context_length"] = int(original * config.rope_scale)
    return {key: value for key, value in values.items() if value is not None}
