import subprocess
import sys

import numpy as np
import pytest

import ringlet
from ringlet.gguf import write_gguf
from tests.support.vocabularies import END, START, UNUSED, vocabulary


@pytest.fixture
def path(tmp_path):
    write_gguf(tmp_path / "vocabulary", vocabulary(add_bos_token=True, add_eos_token=True), [])
    return tmp_path / "vocabulary"


def test_a_vocabulary_alone_encodes_and_decodes(path):
    tokenizer = ringlet.load_tokenizer(str(path))
    assert isinstance(tokenizer, ringlet.Tokenizer)
    assert len(tokenizer) == UNUSED + 1
    assert tokenizer.encode("hi<|im_end|>") == tokenizer.encode("hi<|im_end|>", False) == [*b"hi", END]
    assert tokenizer.encode("hi", add_special=True) == [START, *b"hi", END]
    assert tokenizer.decode(np.array([START, *"é".encode(), END])) == "é<|im_end|>"


def test_wrong_arguments_are_refused(path):
    tokenizer = ringlet.load_tokenizer(path)
    with pytest.raises(ringlet.InputError, match="Cannot encode a bytes"):
        tokenizer.encode(b"hi")
    with pytest.raises(ringlet.InputError, match="not token ids"):
        tokenizer.decode("hi")


def test_pytorch_is_not_imported(path):
    program = "import sys, ringlet; ringlet.load_tokenizer(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, path], check=True)
