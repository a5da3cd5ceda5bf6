"""`ringlet perplexity`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.parameters import CpuExperts, DeviceName, GpuLayers, KeyType, ModelName, Threads, ValueType
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.text_input import read_text

# (label, format) for each field of `Scores`. The JSON output uses the fields' names.
_LINES = {
    "perplexity": ("perplexity", ".4f"),
    "against_perplexity": ("perplexity of the other", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "top_token_agreement": ("same top token", ".2%"),
}


def perplexity(
    model: ModelName,
    text: Annotated[Path, Argument(metavar="TEXT", help="The UTF-8 text file to score.")],
    context: Annotated[int, Option("-c", "--context", min=8, metavar="N", help="Tokens per chunk.")] = 512,
    chunks: Annotated[
        int | None,
        Option("--chunks", min=1, metavar="N", help="Score only the first N chunks.  [default: all]"),
    ] = None,
    against: Annotated[
        str | None,
        Option(metavar="OTHER", help="Also report KL divergence and top-token agreement with OTHER."),
    ] = None,
    lora: Adapters = None,
    device: DeviceName = "auto",
    gpu_layers: GpuLayers = None,
    n_cpu_moe: CpuExperts = None,
    threads: Threads = None,
    cache_type_k: KeyType = None,
    cache_type_v: ValueType = None,
    as_json: Annotated[bool, Option("--json", help="Print a JSON object.")] = False,
) -> None:
    """Measure how well a model predicts a text, as llama-perplexity does."""
    content = read_text(text)

    from ringlet.device import pick_device
    from ringlet.hub import locate_model
    from ringlet.perplexity import score
    from ringlet.settings import read_settings
    from ringlet.weights import WeightFile, open_adapters

    with clean_exit_on_signals():
        settings = read_settings(
            {
                "cache_type_k": cache_type_k,
                "cache_type_v": cache_type_v,
                "n_cpu_moe": n_cpu_moe,
                "threads": threads,
                "spec_type": "none",
            }
        )
        chosen = pick_device(device, settings)
        adapters = open_adapters(adapter_scales(lora))
        file = WeightFile(locate_model(model), adapters)
        other = None if against is None else WeightFile(locate_model(against))
        scores = score(
            file, content, chosen, context=context, most_chunks=chunks, gpu_layers=gpu_layers, against=other
        )

    estimates = {field: estimate for field in _LINES if (estimate := getattr(scores, field))}
    if as_json:
        record: dict[str, object] = {"model": file.path.name, "against": other and other.path.name}
        record |= {
            "device": scores.hardware,
            "context": context,
            "chunks": scores.chunks,
            "tokens": scores.tokens,
        }
        for field, estimate in estimates.items():
            record |= {field: estimate.value, f"{field}_error": estimate.error}
        print(json.dumps(record, indent=2), flush=True)
        return
    extent = f"{scores.chunks} x {context} tokens, {scores.tokens} scored"
    print(f"{file.path.name} on {scores.hardware}: {extent}")
    for field, estimate in estimates.items():
        label, layout = _LINES[field]
        print(f"{label}: {estimate.value:{layout}} ± {estimate.error:{layout}}", flush=True)
