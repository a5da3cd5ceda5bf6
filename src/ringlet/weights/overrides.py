"""Applies `override_kv` and the RoPE options to a file's metadata."""

from ringlet.config import EngineConfig
from ringlet.gguf import Metadata
from ringlet.progress import note


def overridden(metadata: Metadata, config: EngineConfig) -> Metadata:
    given = dict(config.override_kv or {})
    if added := [key for key in given if key not in metadata]:
        note(f"The file has no {', '.join(added)} to override, so that is added.")
    metadata = Metadata({**metadata, **given}, source="The overridden metadata") if given else metadata
    prefix = f"{metadata.text('general.architecture')}."
    rope = {prefix + key: value for key, value in _rope_keys(metadata.under(prefix), config).items()}
    return Metadata({**metadata, **rope}) if rope else metadata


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
