import math

import pytest

import ringlet
from ringlet import InputError
from ringlet.engine.spec_decode.ngram import NgramProposer
from tests.support.scripted import write_scripted
from tests.support.vocabularies import vocabulary


def test_a_cpu_drafts_by_default_and_a_stop_inside_a_run_holds(model, scripted_file):
    reply = model.generate("ab" * 20 + "a", max_tokens=40, temperature=0)
    assert reply.text == "ba" * 20 and reply.accepted == reply.drafted > 30
    assert model.generate("ab" * 20 + "a", stop="babab", temperature=0).tokens == list(b"babab")
    with ringlet.load(scripted_file, device="cpu", spec_draft_n_max=0) as plain:
        assert plain.generate("ab" * 20 + "a", max_tokens=40, temperature=0).drafted == 0


def test_drafts_of_one_token_do_not_make_it_likelier(model, monkeypatch):
    monkeypatch.setattr(NgramProposer, "acceptance_rates", lambda self, known, count: [1.0] * min(count, 7))
    monkeypatch.setattr(NgramProposer, "propose", lambda self, known, count: [ord("y")] * count)
    reply = model.generate("?", max_tokens=1000, temperature=1, seed=0)
    chance = 1 / (1 + math.exp(0.5))
    assert abs(reply.text.count("y") / 1000 - chance) < 3 * math.sqrt(chance * (1 - chance) / 1000)
    assert reply.accepted > 300


def test_a_draft_model_must_be_named_and_of_the_same_family(scripted_file, tmp_path):
    with pytest.raises(InputError, match="Name it with -md"):
        ringlet.load(scripted_file, device="cpu", spec_type="draft-simple")
    other = write_scripted(tmp_path / "other.gguf", vocabulary(words=["w", "xx", "yy", "zz"]))
    with pytest.raises(InputError, match="another vocabulary"):
        ringlet.load(scripted_file, device="cpu", model_draft=other)
    with ringlet.load(scripted_file, device="cpu", model_draft=scripted_file) as model:
        assert model.generate("a", max_tokens=4).text == "baba"


def test_a_missing_mtp_block_is_named(scripted_file, capsys):
    ringlet.load(scripted_file, device="cpu", spec_type="draft-mtp", model_draft="absent.gguf").close()
    assert "has no MTP block" in capsys.readouterr().err
