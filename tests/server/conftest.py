import pytest

from ringlet.server import threads
from tests.support.scripted import write_scripted
from tests.support.serving import serving


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("server") / "scripted.gguf")


@pytest.fixture(scope="module")
def served(scripted_file):
    with serving(scripted_file, ping_seconds=0.02) as served:
        yield served


@pytest.fixture(autouse=True)
def unpaced_parser(monkeypatch):
    monkeypatch.setattr(threads, "PARSER_SHARE", 1.0)
