"""The two promises: a program written for a release keeps working, and a file that it saved keeps opening."""

import pytest

from tests.support.scripted import write_scripted


@pytest.fixture(scope="session")
def scripted_file(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("promises") / "scripted.gguf")
