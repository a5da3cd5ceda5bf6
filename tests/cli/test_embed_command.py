import json

import numpy as np

from ringlet.convert import convert
from tests.support.encoders import expected_embedding, save_encoder


def test_each_argument_or_line_gives_a_line_of_json(ringlet, tmp_path):
    model, texts = save_encoder("bert", tmp_path), ["The cat", "", "no"]
    convert(tmp_path, path := tmp_path / "model.gguf", type="F32")
    expected = [expected_embedding("bert", model, tmp_path, text)[:9] for text in texts]
    (file := tmp_path / "texts.txt").write_bytes(b"\xef\xbb\xbfThe cat\r\n\r\nno\r\n")
    command = "embed", path, "--device", "cpu", "--no-normalize", "--dimensions", 9
    outcomes = (
        ringlet(*command, *texts),
        ringlet(*command, "-f", file),
        ringlet(*command, stdin=file.read_bytes()),
    )
    for outcome in outcomes:
        np.testing.assert_allclose([*map(json.loads, outcome.out.splitlines())], expected, atol=5e-3)
    assert "no text to embed" in ringlet(*command).complaint
    assert "It can embed texts" in ringlet("run", path, "Hello", "--device", "cpu").complaint
