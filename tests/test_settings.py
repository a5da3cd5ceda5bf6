import pytest

import ringlet
from ringlet import settings
from ringlet.settings import RULE_NAMES, Settings, imitated_target, read_settings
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
        settings._from_variables.cache_clear()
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
    assert read_settings() == Settings("blas", **expected, trace=True, no_fuse=frozenset(RULE_NAMES))
    variables(max_tile="32")
    given = read_settings({"matmul": "auto", "max_tile": None, "trace": False, "no_fuse": ["add_into_norm"]})
    assert given == Settings("auto", **expected, no_fuse=frozenset({"add_into_norm"}))


@pytest.mark.parametrize("name", [*INVALID, "imitate"])
def test_an_invalid_variable_warns_once_by_name_and_its_default_is_used(name, variables, capsys):
    variables(**{name: INVALID.get(name, "sm_1")})
    for _ in range(2):
        assert (read_settings(), imitated_target()) == (Settings(), None)
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"RINGLET_{name.upper()} cannot be" in warning


@pytest.mark.parametrize(
    ("name", "value"), [*INVALID.items(), ("blas_min_batch", 1.5), ("no_fuse", 3), ("max_tiles", 32)]
)
def test_an_invalid_argument_is_refused_by_name_before_any_download(name, value):
    with pytest.raises(ringlet.InputError, match=name):
        ringlet.load("no/such-model", device="cpu", **{name: value})


def test_arguments_of_load_reach_the_device(tmp_path):
    with ringlet.load(write_scripted(tmp_path / "m.gguf"), device="cpu", no_fuse="all", max_tile=64) as model:
        assert model._pipeline.device.settings == Settings(max_tile=64, no_fuse=frozenset(RULE_NAMES))
