"""Translates llama-server's flags before Typer sees them, since Typer would read `-mg 0` as `-m g`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ringlet.cli.adapters import is_number
from ringlet.cli.ignored_flags import SWITCHES, VALUE_FLAGS
from ringlet.errors import InputError


class Flag(NamedTuple):
    arguments: int
    translate: Callable[..., list[str]] | None = None  # returns our arguments; None ignores the flag


def _alias(name: str) -> Flag:
    return Flag(1, lambda value: [f"{name}={value}"])


def _alias_unless(name: str, *defaults: str) -> Flag:
    return Flag(1, lambda value: [] if value in defaults else [f"{name}={value}"])


def _gpu_layers(value: str) -> list[str]:
    return [] if value in ("auto", "-1") else [f"--gpu-layers={9999 if value in ('all', '-2') else value}"]


def _device(value: str) -> list[str]:
    name = value.lower().replace("rocm", "cuda")
    return [f"--device={'cpu' if name == 'none' else f'cuda:{name[4:]}' if name[4:].isdigit() else name}"]


def _unsafe_to_ignore(what: str) -> Flag:
    def refuse(value: str) -> list[str]:
        raise InputError(f"Ringlet has no {what}. Leave out that flag.")

    return Flag(1, refuse)


_SPELLINGS = {
    "-m --model": _alias("--model"),
    "-hf -hfr --hf-repo": _alias("--hf-repo"),
    "-hff --hf-file": _alias("--hf-file"),
    "-c --ctx-size --context": _alias_unless("--context", "0"),
    "-n --predict --n-predict --max-tokens": _alias_unless("--max-tokens", "-1", "-2"),
    "-np --parallel": _alias_unless("--parallel", "-1"),
    "-b --batch-size": _alias("--batch-size"),
    "-ub --ubatch-size": _alias("--ubatch-size"),
    "-ngl --gpu-layers --n-gpu-layers": Flag(1, _gpu_layers),
    "-ncmoe --n-cpu-moe": _alias("--n-cpu-moe"),
    "-cmoe --cpu-moe": Flag(0, lambda: ["--n-cpu-moe=9999"]),
    "-dev --device": Flag(1, _device),
    "-t --threads": _alias_unless("--threads", "-1", "0"),
    "-ctk --cache-type-k": _alias("--cache-type-k"),
    "-ctv --cache-type-v": _alias("--cache-type-v"),
    "-cram --cache-ram": _alias("--cache-ram"),
    "-a --alias": _alias("--alias"),
    "-s --seed": _alias_unless("--seed", "-1"),
    "--temp --temperature": _alias("--temp"),
    "--sleep-idle-seconds": _alias_unless("--sleep-idle-seconds", "-1"),
    "-rea --reasoning": _alias("--reasoning"),
    "--reasoning-effort": _alias_unless("--reasoning-effort", "default"),
    "--usage": Flag(0, lambda: ["--help"]),
    "--api-key": _alias("--api-key"),
    "--spec-type": Flag(1, lambda listed: [f"--spec-type={listed.partition(',')[0]}"]),
    "--spec-draft-n-max --draft --draft-n --draft-max": _alias("--spec-draft-n-max"),
    "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": _alias(
        "--model-draft"
    ),
    "--ssl-key-file --ssl-cert-file": _unsafe_to_ignore("TLS; put a proxy before it"),
    "--lora": _alias("--lora"),
    "--lora-scaled": Flag(1, lambda *path_and_scale: [f"--lora={':'.join(path_and_scale)}"]),
    "--control-vector --control-vector-scaled": _unsafe_to_ignore("control vectors"),
    "--control-vector-layer-range": Flag(2),
    # Ringlet always behaves as these flags ask.
    "--jinja --metrics -cb --cont-batching -kvu --kv-unified --no-context-shift": Flag(0, list),
    SWITCHES: Flag(0),
    VALUE_FLAGS: Flag(1),
}
FLAGS = {name: flag for names, flag in _SPELLINGS.items() for name in names.split()}
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "1", "0")


def resolve(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments for Typer, and the flags that were ignored."""
    ours, ignored, at = list[str](), list[str](), 0
    while at < len(words):
        name, equals, attached = words[at].partition("=")
        name, at = name.replace("_", "-") if name.startswith("--") else name, at + 1
        if not (flag := FLAGS.get(name)):
            if name[:1] == "-" and name[1:2].isalpha() and name != "-h":
                raise InputError(f"There is no flag {name}. See `ringlet serve --help`.")
            ours.append(name + equals + attached if name.startswith("--") else words[at - 1])
            continue
        count = flag.arguments
        if name in ("-fa", "--flash-attn") and "".join(words[at : at + 1]) not in _SWITCH_VALUES:
            count = 0  # older launch lines give it no value
        if name == "--lora-scaled" and not equals and is_number("".join(words[at + 1 : at + 2])):
            count = 2  # older launch lines pass the scale as a separate argument
        values = [attached] if equals and flag.arguments else list(words[at : at + count])
        if len(values) < count:
            raise InputError(f"{name} needs a value. See `ringlet serve --help`.")
        at += 0 if equals else count
        if flag.translate:
            ours += flag.translate(*values)
        else:
            ignored.append(name)
    return ours, ignored
