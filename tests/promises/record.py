"""Writes `data/`: the public surface of a release, and files that the release saved.

The committed data comes from commit 9b0bf25. This script reads that commit's private tables, so it runs only
against a checkout of it. Never record again to make a test pass: a failure means that a promise is broken.

    git worktree add ../released 9b0bf25
    PYTHONPATH=../released/src python -m tests.promises.record
"""

import dataclasses
import inspect
import json
import pickle
import tempfile
from pathlib import Path
from pkgutil import resolve_name

import torch
from safetensors.torch import save_file

import ringlet
from ringlet import settings
from ringlet.cli.llama_flags import FLAGS
from ringlet.convert import convert
from ringlet.errors import InputError
from ringlet.llm.options import Options
from ringlet.nn import QuantLinear, load_linears
from ringlet.server import dialects, metrics, queries, static
from ringlet.text import ChatOptions
from tests.promises.surface import DATA, commands, parameters, schema
from tests.support.checkpoints import save_checkpoint, tiny_model
from tests.support.model_files import PROMPT, reference_logits

MODULES = "ringlet", "ringlet.ops", "ringlet.nn"
METHODS = {
    "Model": "generate chat stream tokenize detokenize logits close __enter__ __exit__",
    "Tokenizer": "encode decode __len__",
    "PackedTensor": "to dequantize",
    "nn.QuantLinear": "from_linear forward",
}


def surface() -> dict:
    names = {module: resolve_name(module).__all__ for module in MODULES}
    exported = [f"{module}:{name}" for module in MODULES for name in names[module]]
    callables = [name for name in exported if inspect.isroutine(resolve_name(name))]
    callables += ["ringlet:Reply", "ringlet.nn:QuantLinear"]
    callables += [f"ringlet:{owner}.{name}" for owner, some in METHODS.items() for name in some.split()]
    classes = [name for name in exported if inspect.isclass(resolve_name(name))]
    bases = ["ringlet:RingletError", "builtins:Exception", "builtins:ValueError", "torch.nn:Linear"]
    occupancy = metrics.Occupancy(*[0] * len(metrics.Occupancy._fields))
    families = metrics.Metrics(lambda: occupancy, float).registry.collect()
    return {
        "names": names,
        "parameters": {name: parameters(name) for name in callables},
        "bases": {c: [b for b in bases if issubclass(resolve_name(c), resolve_name(b))] for c in classes},
        "reply": [field.name for field in dataclasses.fields(ringlet.Reply)],
        "settings": list(settings.PARSERS),
        "choices": {
            "no_fuse": ["all", *settings.RULE_NAMES],
            "cache_type_k": settings.CACHE_TYPE_NAMES,
            "cache_type_v": settings.CACHE_TYPE_NAMES,
            "spec_type": list(settings.SPEC_TYPES),
            "matmul": ["auto", "packed", "blas"],
            "max_tile": [0, 32, 64, 96, 128],
        },
        "options": list(Options.__annotations__),
        "chat_options": list(ChatOptions.__annotations__),
        "variables": [f"RINGLET_{name.upper()}" for name in [*settings.PARSERS, "imitate"]],
        "schemas": {op: schema(op) for op in [*ringlet.ops.__all__, "no_gradient"]},
        "commands": commands(),
        "llama_server_flags": {name: flag.arguments for name, flag in FLAGS.items() if _is_accepted(flag)},
        "routes": {
            "GET": [*queries.GETS, *static.FILES, "/metrics"],
            "POST": [*queries.POSTS, *dialects.DIALECTS],
        },
        "metrics": {family.name: family.type for family in families if family.name.startswith("ringlet_")},
    }


def _is_accepted(flag) -> bool:
    try:
        return not flag.translate or flag.translate(*["1"] * flag.arguments) is not None
    except InputError:
        return False


def save_files() -> None:
    """Save a model, pickles and state dicts, and beside them the values that they must give."""
    model, values = DATA / "model.gguf", {}
    small = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = save_checkpoint(tiny_model("qwen35-tied", **small), Path(folder))
        convert(checkpoint, model, type="Q8_0", rotate=64)
    values["logits"] = reference_logits(model, PROMPT[:16])
    values["ids"] = torch.tensor(ringlet.load_tokenizer(model).encode("<|im_start|>the fox 🦊<think>"))

    torch.manual_seed(0)
    regrouped = load_linears(model)["blk.0.ssm_out.weight"]
    assert regrouped.weight.rotation.regroup
    tensors = {
        "plain": ringlet.quantize(torch.randn(8, 64), "q4_0"),
        "rotated": ringlet.quantize(torch.randn(8, 64), "q8_0", rotate=32),
        "regrouped": regrouped.weight,
        "keys": ringlet.quantize(torch.randn(1, 2, 3, 64), "q8_0"),
    }
    for name, tensor in tensors.items():
        (DATA / f"{name}.pickle").write_bytes(pickle.dumps(tensor))
        values[f"{name}.values"], values[f"{name}.blocks"] = tensor.dequantize(), tensor.blocks
    layers = {
        "plain": QuantLinear(tensors["plain"]),
        "rotated": QuantLinear(tensors["rotated"], torch.randn(8), scale=0.25),
        "regrouped": regrouped,
    }
    for name, layer in layers.items():
        save_file(layer.state_dict(), DATA / f"{name}.safetensors")
        x = values[f"{name}.x"] = torch.randn(3, layer.in_features)
        bias = 0 if layer.bias is None else layer.bias.detach()
        values[f"{name}.y"] = layer.weight_scale * x @ layer.weight.dequantize().T + bias
    torch.save(layers["rotated"], DATA / "layer.pt")
    save_file({name: x.contiguous().clone() for name, x in values.items()}, DATA / "expected.safetensors")


def _one_entry_a_line(value, depth: int = 0) -> str:
    """Format JSON with its innermost lists and objects on one line each."""
    if not isinstance(value, dict) or (depth > 2 and not any(isinstance(x, dict) for x in value.values())):
        return json.dumps(value)
    lines = [
        f"{' ' * (depth + 1)}{json.dumps(k)}: {_one_entry_a_line(x, depth + 1)}" for k, x in value.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n" + " " * depth + "}"


if __name__ == "__main__":
    (DATA / "surface.json").write_text(_one_entry_a_line(surface()) + "\n", encoding="utf-8")
    save_files()
