"""The released names, parameters, keywords and op schemas remain. Optional ones may be added."""

import re
from pkgutil import resolve_name

import pytest
import torch

import ringlet
from tests.promises.surface import parameters, released, schema
from tests.support.scripted import SENTENCE, SENTENCE_IDS

HELLO = [{"role": "user", "content": "Hello"}]
SETTINGS = {
    "matmul": "packed",
    "blas_min_batch": 64,
    "blas_scratch_mib": 16,
    "max_tile": 64,
    "trace": False,
    "no_fuse": ["bias_into_attention"],
    "cache_type_k": "f16",
    "cache_type_v": "f16",
    "threads": 1,
    "n_cpu_moe": 0,
    "spec_type": "model",
    "spec_draft_n_max": 2,
}
OPTIONS = {
    "max_tokens": 20,
    "stop": ["never"],
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "repeat_penalty": 1.01,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repeat_last_n": 8,
    "seed": 1,
    "logit_bias": {0: -1.0},
    "cache_prompt": False,
}
CHAT_OPTIONS = {
    "tools": [],
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "response_format": {"type": "text"},
    "grammar": f'root ::= "{SENTENCE}"',
    "thinking": False,
    "reasoning_effort": "none",
    "reasoning_budget": 10,
    "chat_template_kwargs": {"unused": 1},
}


@pytest.fixture(scope="module")
def model(scripted_file):
    with ringlet.load(scripted_file, device="cpu") as model:
        yield model


@pytest.mark.parametrize(("module", "names"), released("names").items())
def test_names_are_exported(module, names):
    assert set(names) <= set(resolve_name(module).__all__)
    assert [name for name in names if not hasattr(resolve_name(module), name)] == []


@pytest.mark.parametrize("name", released("parameters"))
def test_parameters_keep_their_names_positions_kinds_and_defaults(name):
    then, now = released("parameters")[name], parameters(name)
    positional = [each for each in then if each.startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert set(then) <= set(now)
    assert [each for each in now if each not in then and "=" not in each and "VAR_" not in each] == []


def test_classes_keep_their_bases():
    for name, bases in released("bases").items():
        assert [base for base in bases if not issubclass(resolve_name(name), resolve_name(base))] == [], name


@pytest.mark.parametrize("op", released("schemas"))
def test_torch_ops_keep_their_schemas(op):
    arguments, _, results = released("schemas")[op].partition(") -> ")
    added = r"(, \*|, [^,=]+=[^,]+)*"  # These are new arguments with defaults.
    assert re.fullmatch(re.escape(arguments) + added + re.escape(f") -> {results}"), schema(op))


def test_load_takes_every_setting(scripted_file):
    settings = SETTINGS | {"model_draft": scripted_file}
    assert list(settings) == released("settings")
    with ringlet.load(scripted_file, device="cpu", context=128, gpu_layers=None, lora=None, **settings) as m:
        reply = m.generate("\n", temperature=0)
    assert reply.text == SENTENCE


@pytest.mark.parametrize("name", released("settings"))
def test_each_setting_is_read(name, tmp_path):
    """A setting that was accepted and then ignored would not be checked. None leaves it unset."""
    with pytest.raises(ringlet.InputError, match=name):
        ringlet.load(tmp_path / "missing.gguf", device="cpu", **{name: -1.5})
    with pytest.raises(ringlet.ModelError, match=r"missing\.gguf"):
        ringlet.load(tmp_path / "missing.gguf", device="cpu", **{name: None})


@pytest.mark.parametrize("name", released("choices"))
def test_settings_keep_their_choices(name, tmp_path):
    """The choices of `no_fuse` are the names of the fusion rules. An accepted value leads on to the file."""
    for choice in released("choices")[name]:
        with pytest.raises(ringlet.ModelError, match=r"missing\.gguf"):
            ringlet.load(tmp_path / "missing.gguf", device="cpu", **{name: choice})
    with pytest.raises(ringlet.InputError, match=name):
        ringlet.load(tmp_path / "missing.gguf", device="cpu", **{name: "nonsense"})


def test_calls_take_every_option(model):
    assert (list(OPTIONS), list(CHAT_OPTIONS)) == (released("options"), released("chat_options"))
    assert model.generate("\n", **OPTIONS).text == SENTENCE
    assert "".join(model.stream("\n", **OPTIONS)) == SENTENCE
    unset = dict.fromkeys(OPTIONS | CHAT_OPTIONS)
    for options in [unset | OPTIONS, *({name: value} for name, value in CHAT_OPTIONS.items())]:
        assert model.chat(HELLO, **options).text == SENTENCE, options
        assert "".join(model.stream(HELLO, **options)) == SENTENCE, options
    with pytest.raises(TypeError, match="nonsense"):
        model.chat(HELLO, nonsense=1)


def test_results_keep_their_types_and_members(model):
    reply, logits = model.generate("\n", temperature=0), model.logits(model.tokenize("a"))
    assert isinstance(model, ringlet.Model) and isinstance(reply, ringlet.Reply)
    members = [getattr(reply, name) for name in released("reply")]
    assert members == [SENTENCE, SENTENCE_IDS, "stop", "", [], 0, 0]
    assert (logits.dtype, logits.device.type, logits.argmax(1).tolist()) == (torch.float32, "cpu", [ord("b")])
