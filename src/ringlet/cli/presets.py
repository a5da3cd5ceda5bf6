"""Reads `--models-preset`, llama-server's INI file that gives each model its flags."""

import configparser
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ringlet.cli.llama_flags import FLAGS, Translation
from ringlet.cli.llama_variables import BOOLEANS, PREFIX, add_setting, flag_of
from ringlet.cli.text_input import read_text
from ringlet.errors import InputError
from ringlet.hub.catalog import Entry, find_model
from ringlet.progress import note

# These belong to the router, and never reach a model's process.
ROUTER_FLAGS = re.compile(
    r"--(no-)?(host|port|api-prefix|ui|api-key|api-key-file|cors-\w+|models-\w+|alias|hf-token)(=|$)"
)


@dataclass
class Preset:
    flags: list[str] = field(default_factory=list)
    path: Path | None = None
    aliases: tuple[str, ...] = ()
    load_on_startup: bool = False

    @property
    def names_a_model(self) -> bool:
        return bool(self.path) or any(flag.startswith("--hf-repo=") for flag in self.flags)


def read_presets(file: Path, own_flags: dict[str, int]) -> dict[str, Preset]:
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes=";", interpolation=None, default_section="", strict=False
    )
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    # Indenting continues no value. Keys before the first section, such as `version`, count as those of [*].
    first, *rest = [line.strip() for line in read_text(file).split("\n")]
    try:
        parser.read_file(["[*]", first, *rest])
    except configparser.ParsingError as error:
        raise InputError(f"{file}, line {error.errors[0][0] - 1}: write [NAME] or key = value.") from None
    return {name.strip(): _preset(parser[name], f"{file}, [{name}]", own_flags) for name in parser.sections()}


def with_presets(models: dict[str, Entry], presets: Mapping[str, Preset]) -> dict[str, Entry]:
    """Add the models that presets define. Each model gets the flags of [*], then those of its section."""
    shared = tuple(presets.get("*", Preset()).flags)
    models = {name: replace(entry, flags=entry.flags + shared) for name, entry in models.items()}
    for name, preset in presets.items():
        entry = (
            Entry(name, "preset", preset.path, shared) if preset.names_a_model else find_model(models, name)
        )
        if entry and name != "*":
            flags, aliases = (*entry.flags, *preset.flags), entry.aliases + preset.aliases
            models[entry.name] = replace(entry, flags=flags, aliases=aliases)
    return models


def _preset(section: Mapping[str, str], place: str, own_flags: dict[str, int]) -> Preset:
    preset, line = Preset(), Translation()
    counts = own_flags | {name: flag.arguments for name, flag in FLAGS.items()}
    for key, value in section.items():
        name = key.lstrip("-").replace("_", "-")
        value = value[1:-1] if re.fullmatch(r'"[^"]*"', value) else value
        spellings = [flag_of(key)] if key.startswith(PREFIX) else [f"--{name}", f"-{name}"]
        if name == "load-on-startup" and value.lower() in BOOLEANS:
            preset.load_on_startup = BOOLEANS[value.lower()]
        elif flag := next(filter(counts.__contains__, spellings), None):
            add_setting(line, flag, value, counts, key)
        elif name in ("stop-timeout", "dedup-cache-models"):
            line.ignored.append(key)
        elif name != "version":
            raise InputError(f"{place}: cannot use {key} = {value}. See `ringlet serve --help`.")
    if line.refusals:
        raise InputError(f"{place}: {line.refusals[0]}")
    for argument in line.arguments:
        flag, _, value = argument.partition("=")
        if flag == "--model":
            preset.path = Path(value).expanduser()
        elif flag == "--alias":
            preset.aliases += tuple(alias.strip() for alias in value.split(","))
        elif ROUTER_FLAGS.match(argument):
            raise InputError(f"{place}: {flag} applies to the whole server. Give it on the command line.")
        else:
            preset.flags.append(argument)
    if line.ignored:
        note(f"{place}: these keys have no effect here: {' '.join(line.ignored)}")
    return preset
