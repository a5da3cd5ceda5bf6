from pathlib import Path

import pytest
from typer.main import get_command

import ringlet
from ringlet import config
from ringlet.backends.common.targets import imitated_target
from ringlet.cli.app import build_app
from ringlet.config import FUSION_RULES, OPTIONS, EngineConfig
from ringlet.llm.options import EngineOptions
from tests.support.scripted import write_scripted

INVALID = {
    "matmul": "fast",
    "blas_min_batch": "-3",
    "blas_scratch_mib": "0",
    "max_tile": "48",
    "trace": "loud",
    "no_fuse": "add_into_norm,everything",
}


@pytest.fixture
def variables(monkeypatch):
    def forget():
        config._from_variables.cache_clear()
        imitated_target.cache_clear()

    def set_variables(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"RINGLET_{name.upper()}", value)

    forget()
    yield set_variables
    forget()


def test_variables_are_read_once_and_arguments_beat_them(variables):
    variables(
        matmul="BLAS", blas_min_batch="8", blas_scratch_mib="64", max_tile="96", trace="1", no_fuse="all"
    )
    expected = {"blas_min_batch": 8, "blas_scratch_mib": 64, "max_tile": 96}
    assert EngineConfig.parse() == EngineConfig(
        matmul="blas", **expected, trace=True, no_fuse=frozenset(FUSION_RULES)
    )
    variables(max_tile="32")
    given = EngineConfig.parse(matmul="auto", max_tile=None, trace=False, no_fuse=["add_into_norm"])
    assert given == EngineConfig(matmul="auto", **expected, no_fuse=frozenset({"add_into_norm"}))


@pytest.mark.parametrize("name", [*INVALID, "imitate"])
def test_an_invalid_variable_warns_once_by_name_and_its_default_is_used(name, variables, capsys):
    variables(**{name: INVALID.get(name, "sm_1")})
    for _ in range(2):
        assert (EngineConfig.parse(), imitated_target()) == (EngineConfig(), None)
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"RINGLET_{name.upper()} cannot be" in warning


@pytest.mark.parametrize(
    ("name", "value"), [*INVALID.items(), ("blas_min_batch", 1.5), ("no_fuse", 3), ("max_tiles", 32)]
)
def test_an_invalid_argument_is_refused_by_name_before_any_download(name, value):
    with pytest.raises(ringlet.InputError, match=name):
        ringlet.load("no/such-model", device="cpu", **{name: value})


def test_arguments_of_load_reach_the_backend(tmp_path):
    with ringlet.load(write_scripted(tmp_path / "m.gguf"), device="cpu", no_fuse="all", max_tile=64) as model:
        assert model._model.driver.open_engine().runner.backend.config == EngineConfig(
            device="cpu", max_tile=64, no_fuse=frozenset(FUSION_RULES)
        )


@pytest.mark.parametrize("command", ["run", "serve", "bench", "perplexity"])
def test_every_command_that_runs_a_model_takes_the_flags_that_place_it(command):
    flags = {
        flag for parameter in get_command(build_app()).commands[command].params for flag in parameter.opts
    }
    shared = (
        "device",
        "gpu_layers",
        "n_cpu_moe",
        "override_tensor",
        "threads",
        "cache_type_k",
        "cache_type_v",
        "max_prefill_tokens",
    )
    assert {flag for name in shared for flag in OPTIONS[name].flags} <= flags


def test_the_manual_lists_every_option():
    pages = (Path(__file__).parents[1] / "docs" / page for page in ("python.md", "hardware.md"))
    manual = "".join(page.read_text(encoding="utf-8") for page in pages).lower()
    assert [name for name in OPTIONS if f"`{name}`" not in manual] == []


def test_type_checkers_know_every_option_of_load():
    assert {"device", "context", "gpu_layers", *EngineOptions.__annotations__} == set(OPTIONS)
