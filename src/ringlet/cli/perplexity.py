"""`ringlet perplexity`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ringlet.cli.adapters import Adapters, adapter_scales
from ringlet.cli.engine_flags import BATCHING, DISK_CACHE, PICTURES, SPECULATIVE, engine_flags
from ringlet.cli.parameters import ModelName
from ringlet.cli.signals import clean_exit_on_signals
from ringlet.cli.text_input import read_text
from ringlet.config import EngineConfig

# (label, format) for each field of `Scores`. The JSON output uses the fields' names.
_LINES = {
    "perplexity": ("perplexity", ".4f"),
    "against_perplexity": ("perplexity of the other", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "top_token_agreement": ("same top token", ".2%"),
}


@engine_flags(without=("context", *BATCHING, *DISK_CACHE, *PICTURES, *SPECULATIVE))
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
    as_json: Annotated[bool, Option("--json", help="Print a JSON object.")] = False,
    *,
    config: EngineConfig,
) -> None:
    """Measure how well a model predicts a text, as llama-perplexity does."""
    content = read_text(text)

    from ringlet.backends.registry import open_backend
    from ringlet.hub import locate_model, open_adapters
    from ringlet.perplexity import score
    from ringlet.weights import WeightFile

    with clean_exit_on_signals():
        backend = open_backend(config := config.updated(context=context))
        adapters = open_adapters(adapter_scales(lora))
        file = WeightFile(locate_model(model), adapters, config)
        other = None if against is None else WeightFile(locate_model(against))
        scores = score(file, content, backend, config, max_chunks=chunks, against=other)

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
