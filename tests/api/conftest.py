import pytest

import ringlet
from tests.support.scripted import write_scripted


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("api") / "scripted.gguf")


@pytest.fixture
def model(scripted_file):
    with ringlet.load(scripted_file, device="cpu") as model:
        yield model
