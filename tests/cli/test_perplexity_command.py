import json

import numpy as np
import pytest
import torch

from ringlet import load
from ringlet.gguf import GGUFFile
from tests.support.model_files import Converted, mean_kl, rewritten
from tests.support.scripted import write_scripted
from tests.support.vocabularies import vocabulary

TEXT = "Où est le café?\nIt is on the left, past the mill.\n\n" * 13 + "The end."


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return [Converted("llama3", kind).write(tmp_path_factory.mktemp(kind)) for kind in ("Q4_0", "F32")]


@pytest.fixture
def run(ringlet, tmp_path):
    def run(model, *options, text=TEXT):
        (tmp_path / "text.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return ringlet("perplexity", model, tmp_path / "text.txt", "--device", "cpu", *options)

    return run


@pytest.fixture
def scores(run):
    return lambda *arguments, **text: json.loads(run(*arguments, "--json", **text).out)


def second_halves(path, context):
    """The logits that score each chunk's second half, and the tokens that followed."""
    with load(path, device="cpu", context=context) as model:
        ids = model.tokenize(TEXT)
        chunks = [ids[start:][:context] for start in range(0, len(ids) // context * context, context)]
        logits = [model.logits(chunk) for chunk in chunks]
    half = context // 2
    return torch.cat([rows[half:-1] for rows in logits]), torch.tensor(chunks)[:, half + 1 :].flatten()


@pytest.mark.parametrize("context", [33, 600])
def test_the_figures_are_those_of_the_logits(files, scores, context):
    (ours, targets), (theirs, _) = (second_halves(file, context) for file in files)
    losses = [torch.nn.functional.cross_entropy(x, targets, reduction="none") for x in (ours, theirs)]
    expected = {
        "tokens": len(targets),
        "perplexity": losses[0].mean().exp(),
        "perplexity_error": losses[0].mean().exp() * losses[0].std() / len(targets) ** 0.5,
        "against_perplexity": losses[1].mean().exp(),
        "kl_divergence": mean_kl(theirs, ours),
        "top_token_agreement": (ours.argmax(-1) == theirs.argmax(-1)).float().mean(),
    }
    found = scores(files[0], "-c", context, "--against", files[1])
    assert 0 < found["top_token_agreement"] < 1
    assert {key: found[key] for key in expected} == pytest.approx(
        {key: float(value) for key, value in expected.items()}, rel=1e-4
    )


def test_bos_takes_the_first_place_of_every_chunk(files, scores, tmp_path):
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}
    path = rewritten(files[1], tmp_path / "bos.gguf", keys)
    first, second, third = (scores(path, "-c", 8, text=f"1234567{x}2345678") for x in ("a1", "b1", "a2"))
    assert first["chunks"] == 2
    assert first == second != third


def test_a_certain_text_has_a_perplexity_of_one(run, scripted_file):
    outcome = run(scripted_file, "-c", 16, "--chunks", 2, text="ab" * 99)
    assert outcome.out == "scripted.gguf on CPU: 2 x 16 tokens, 14 scored\nperplexity: 1.0000 ± 0.0000\n"


def test_control_markers_are_plain_text(scores, scripted_file):
    assert scores(scripted_file, "-c", 10, text="<|im_end|>" * 3)["chunks"] == 3


def test_the_cache_types_apply_to_the_model_and_not_to_the_other(files, scores):
    same = files[1], "-c", 64, "--chunks", 1, "--against", files[1]
    plain, rounded = scores(*same), scores(*same, "-ctk", "q4_0", "-ctv", "q8_0")
    assert (plain["kl_divergence"], plain["top_token_agreement"]) == (0, 1)
    assert rounded["kl_divergence"] > 0
    assert rounded["against_perplexity"] == plain["perplexity"] != rounded["perplexity"]


@pytest.mark.parametrize(
    "saved", [f"{TEXT}\n", f"\ufeff{TEXT}", f"{TEXT}\n".replace("\n", "\r\n")], ids=["LF", "BOM", "CRLF"]
)
def test_a_text_scores_the_same_however_it_was_saved(scores, scripted_file, saved):
    context = (len(TEXT.encode()) + 1) // 2  # so that one more token would make a second chunk
    assert len(TEXT.encode()) == 2 * context - 1
    assert scores(scripted_file, "-c", context, text=saved) == scores(scripted_file, "-c", context)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("one\ncafé".encode("cp1252"), "text.txt is not UTF-8 (line 2)"),
        (TEXT.encode("utf-16"), "text.txt is not UTF-8 (line 1)"),
        ("short", "5 tokens, and one chunk takes 512"),
        ("", "0 tokens"),
    ],
    ids=["cp1252", "utf-16", "short", "empty"],
)
def test_a_text_that_cannot_be_scored(run, scripted_file, text, cause):
    assert cause in run(scripted_file, text=text).complaint


def test_a_missing_text_is_named(ringlet, scripted_file, tmp_path):
    assert (
        "absent.txt: No such file" in ringlet("perplexity", scripted_file, tmp_path / "absent.txt").complaint
    )


def test_another_vocabulary_is_refused(run, scripted_file, tmp_path):
    other = write_scripted(tmp_path / "other.gguf", vocabulary(words=["w", "x", "y", "z"]))
    assert "other.gguf has another vocabulary" in run(scripted_file, "--against", other).complaint


def test_damaged_weights_give_no_figure(run, scripted_file, tmp_path):
    content, start = (
        bytearray(scripted_file.read_bytes()),
        GGUFFile(scripted_file).tensors["output.weight"].start,
    )
    content[start : start + 4] = np.float32("nan").tobytes()
    (tmp_path / "nan.gguf").write_bytes(content)
    assert "nan.gguf gives logits that are not finite" in run(tmp_path / "nan.gguf", "-c", 8).complaint
