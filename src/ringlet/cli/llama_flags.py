"""Translates llama-server's flags before Typer sees them, since Typer would read `-mg 0` as `-m g`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ringlet.cli.adapters import is_number
from ringlet.cli.ignored_flags import GROUPS
from ringlet.errors import InputError


class Flag(NamedTuple):
    arguments: int
    translate: Callable[..., list[str] | None] = lambda *values: None  # Our arguments, or None to ignore it.
    explanation: str = ""  # for the note, if the flag is ignored


def _alias(name: str) -> Flag:
    return Flag(1, lambda value: [f"{name}={value}"])


def _alias_unless(name: str, *defaults: str) -> Flag:
    return Flag(1, lambda value: [] if value in defaults else [f"{name}={value}"])


def _gpu_layers(value: str) -> list[str]:
    return [] if value in ("auto", "-1") else [f"--gpu-layers={9999 if value in ('all', '-2') else value}"]


def _device(value: str) -> list[str]:
    name = re.sub(r"^(vulkan|mtl)(?=[0-9])", "webgpu:", value.lower().replace("rocm", "cuda"))
    return [f"--device={'cpu' if name == 'none' else f'cuda:{name[4:]}' if name[4:].isdigit() else name}"]


def _tensor_split(value: str) -> list[str] | None:
    """Shares that are all 0 but one choose a GPU."""
    used = [gpu for gpu, share in enumerate(value.replace("/", ",").split(",")) if share.strip(" 0.")]
    return [f"--main-gpu={used[0]}"] if len(used) == 1 and used[0] else None


def _reciprocal_scale(value: str) -> list[str]:
    if not is_number(value):
        raise InputError("give a number")
    return [f"--rope-scale={1 / float(value)}"] if float(value) else []


def _unsafe_to_ignore(what: str, *defaults: float) -> Flag:
    """Refuse a flag, unless its value is one of the `defaults`, which ask for what Ringlet does."""

    def refuse(value: str) -> list[str]:
        if not (is_number(value) and float(value) in defaults):
            raise InputError(f"Ringlet has no {what}")
        return []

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
    "--moe-cache-mib": _alias("--moe-cache-mib"),
    "-ot --override-tensor": _alias("--override-tensor"),
    "-dev --device": Flag(1, _device),
    "-t --threads": _alias_unless("--threads", "-1", "0"),
    "-ctk --cache-type-k": _alias("--cache-type-k"),
    "-ctv --cache-type-v": _alias("--cache-type-v"),
    "-cram --cache-ram": _alias("--cache-ram"),
    "-a --alias": _alias("--alias"),
    "-s --seed": _alias_unless("--seed", "-1"),
    "--temp --temperature": _alias("--temp"),
    "--samplers --sampler-seq --sampling-seq": _alias("--samplers"),
    "--typical --typical-p": _alias("--typical"),
    "--top-n-sigma --top-nsigma": _alias("--top-n-sigma"),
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
    "-mm --mmproj": _alias("--mmproj"),
    "--no-mmproj --no-mmproj-auto": Flag(0, lambda: ["--no-mmproj"]),
    "--mmproj-auto --mmproj-offload": Flag(0, list),
    "--image-min-tokens": _alias_unless("--image-min-tokens", "-1"),
    "--image-max-tokens": _alias_unless("--image-max-tokens", "-1"),
    "-mg --main-gpu": Flag(1, lambda gpu: None if gpu == "0" else [f"--main-gpu={gpu}"]),
    "-ts --tensor-split": Flag(1, _tensor_split, "One device runs the model; use --split N for several."),
    "-hft --hf-token": _alias("--hf-token"),
    "-l --logit-bias": _alias("--logit-bias"),
    "-r --reverse-prompt": _alias("--stop"),
    "-e": Flag(0, lambda: ["--escape"]),
    "-j --json-schema": _alias("--json-schema"),
    "-jf --json-schema-file": _alias("--json-schema-file"),
    "--ui --webui": Flag(0, lambda: ["--ui"]),
    "--no-ui --no-webui": Flag(0, lambda: ["--no-ui"]),
    "--rope-scale": _alias("--rope-scale"),
    "--rope-freq-scale": Flag(1, _reciprocal_scale),
    "--rope-freq-base": _alias_unless("--rope-freq-base", "0", "0.0"),
    "--yarn-orig-ctx": _alias_unless("--yarn-orig-ctx", "0"),
    "--yarn-ext-factor": _unsafe_to_ignore("partial YaRN", -1, 1),
    "--yarn-attn-factor": _unsafe_to_ignore("extra factor on attention", -1, 1),
    "--yarn-beta-slow": _unsafe_to_ignore("YaRN ramp but the file's", -1, 1),
    "--yarn-beta-fast": _unsafe_to_ignore("YaRN ramp but the file's", -1, 32),
    "--ssl-key-file --ssl-cert-file": _unsafe_to_ignore("TLS, so put a proxy before it"),
    "--lora": _alias("--lora"),
    "--lora-scaled": Flag(1, lambda *path_and_scale: [f"--lora={':'.join(path_and_scale)}"]),
    "--control-vector --control-vector-scaled": _unsafe_to_ignore("control vectors"),
    "--control-vector-layer-range": Flag(2),
    # Ringlet always behaves as these flags ask.
    "--jinja --metrics --slots -cb --cont-batching -kvu --kv-unified --no-context-shift": Flag(0, list),
    **{
        name: Flag(arguments, explanation=group.why if group.explained else "")
        for group in GROUPS
        for arguments, names in enumerate([group.switches, group.value_flags])
        for name in names.split()
    },
}
FLAGS = {name: flag for names, flag in _SPELLINGS.items() for name in names.split()}
_SWITCH_VALUES = ("on", "off", "auto", "true", "false", "enabled", "disabled", "1", "0")


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)  # for Typer
    ignored: list[str] = field(default_factory=list)
    explanations: dict[str, list[str]] = field(default_factory=dict)  # each with its ignored flags
    refusals: list[str] = field(default_factory=list)

    def add(self, name: str, values: Sequence[str], given_as: str = "") -> None:
        """Translate one flag. Messages call it `given_as`, if it came from a variable."""
        if not (flag := FLAGS.get(name)):
            self.arguments.append("=".join([name, *values]))
            return
        try:
            translated = flag.translate(*values)
        except InputError as error:
            self.refusals.append(f"{given_as or name} cannot be used: {error}. Leave it out.")
            return
        self.arguments += translated or []
        if translated is None:
            self.ignored.append(given_as or name)
            if flag.explanation:
                self.explanations.setdefault(flag.explanation, []).append(given_as or name)


def split_flags(words: Sequence[str], own_flags: dict[str, int]) -> Iterator[tuple[str, list[str]]]:
    """Yield each flag with its values, and any other word alone. `own_flags` counts our flags' values."""
    at = 0
    while at < len(words):
        name, equals, attached = words[at].partition("=")
        name, at = name.replace("_", "-") if name.startswith("--") else name, at + 1
        if name not in FLAGS and name not in own_flags:
            if name[:1] == "-" and name[1:2].isalpha() and name != "-h":
                raise InputError(f"There is no flag {name}. See `ringlet serve --help`.")
            yield words[at - 1], []
            continue
        count = takes = FLAGS[name].arguments if name in FLAGS else own_flags[name]
        if name in ("-fa", "--flash-attn") and "".join(words[at : at + 1]) not in _SWITCH_VALUES:
            count = 0  # older launch lines give it no value
        if name == "--lora-scaled" and not equals and is_number("".join(words[at + 1 : at + 2])):
            count = 2  # older launch lines pass the scale as a separate argument
        values = [attached] if equals and (takes or name not in FLAGS) else list(words[at : at + count])
        if len(values) < count:
            raise InputError(f"{name} needs a value. See `ringlet serve --help`.")
        at += 0 if equals else count
        yield name, values
