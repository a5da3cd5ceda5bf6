"""Reads llama-server's `LLAMA_ARG_*` variables as the flags that they stand for."""

from collections.abc import Mapping, Sequence

from ringlet.cli.llama_flags import FLAGS, Translation, split_flags

PREFIX = "LLAMA_ARG_"

_IRREGULAR = {  # Every other variable is named after its long flag.
    "BATCH": "--batch-size",
    "UBATCH": "--ubatch-size",
    "N_PARALLEL": "--parallel",
    "THINK": "--reasoning-format",
    "THINK_BUDGET": "--reasoning-budget",
    "THINK_BUDGET_MESSAGE": "--reasoning-budget-message",
    "ROPE_SCALING_TYPE": "--rope-scaling",
    "SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "HFD_REPO": "--spec-draft-hf",
    "ENDPOINT_METRICS": "--metrics",
    "ENDPOINT_SLOTS": "--slots",
}
_OLDER = {"LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs", "LLAMA_OFFLINE": "--offline"}
BOOLEANS = {
    **dict.fromkeys(["1", "true", "on", "enabled"], True),
    **dict.fromkeys(["0", "false", "off", "disabled"], False),
}
_MODEL = "MODEL"  # stands for the positional argument
_RIVALS = (  # Each set of flags gives one setting, so any of them overrides the variables of all.
    {_MODEL, "-m", "--model", "-hf", "-hfr", "--hf-repo"},
    {"--chat-template", "--chat-template-file"},
    {"--rope-scale", "--rope-freq-scale"},
)
_KEYS = ("--api-key", "--api-key-file")  # These add up, and an empty one must not leave the server open.


def translate(
    words: Sequence[str], environment: Mapping[str, str], own_flags: dict[str, int]
) -> tuple[Translation, list[str]]:
    """Translate a launch line over the variables. Also return the names of the variables that apply."""
    line, result, applied = list(split_flags(words, own_flags)), Translation(), list[str]()
    counts = own_flags | {name: flag.arguments for name, flag in FLAGS.items()}
    given = {name if name.startswith("-") else _MODEL for name, _ in line}
    # LLAMA_ARG_NO_X comes last, since it beats LLAMA_ARG_X.
    names = sorted((name for name in environment if name.startswith(PREFIX)), key=lambda n: ("_NO_" in n, n))
    for variable in [*filter(environment.__contains__, _OLDER), *names]:
        flag, value = flag_of(variable), environment[variable].strip("\r")
        if flag not in _KEYS and (_is_overridden(flag, given) or not (value or flag.startswith("--no-"))):
            continue
        add_setting(result, flag, "1" if flag.startswith("--no-") else value, counts, variable)
        applied += [variable] * (variable not in result.ignored)
    for name, values in line:
        result.add(name, values)
    return result, applied


def flag_of(variable: str) -> str:
    suffix = variable.removeprefix(PREFIX)
    return _OLDER.get(variable) or _IRREGULAR.get(suffix) or "--" + suffix.lower().replace("_", "-")


def add_setting(line: Translation, flag: str, value: str, counts: Mapping[str, int], given_as: str) -> None:
    """Add the flag of a variable or a preset's key. A switch's value says whether it is on."""
    if counts.get(flag) == 0:
        if (wanted := BOOLEANS.get(value.strip().lower())) is None:
            line.refusals.append(f"{given_as} cannot be {value!r}; give 1 or 0.")
        if not wanted:
            flag = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    if counts.get(flag) in (0, 1):
        line.add(flag, [value] * counts[flag], given_as)
    else:
        line.ignored.append(given_as)


def _is_overridden(flag: str, given: set[str]) -> bool:
    """Return whether the line sets this flag, in any spelling."""
    spellings = {flag} | {name for name, each in FLAGS.items() if each is FLAGS.get(flag)}
    return any(flag in names and given & names for names in (spellings, *_RIVALS))
