from pathlib import Path

import pytest

from ringlet.errors import ModelError
from ringlet.hub import locate_model
from ringlet.hub.projectors import projectors_beside

TERNARY = [
    "M-PQ2_0.gguf",
    "M-Q2_0-mtp.gguf",
    "M-Q2_0.gguf",
    "M-Q2_0_g64.gguf",
    "M-dspark-Q4_K_M.gguf",
    "M-mmproj-Q8_0.gguf",
    "mmproj-F16.gguf",
    "mtp-M-Q8_0.gguf",
    "old/m.f16.gguf",
    "README.md",
]


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        (TERNARY, ":Q2_0", "M-Q2_0.gguf"),
        (TERNARY, ":pq2_0", "M-PQ2_0.gguf"),
        (TERNARY, ":Q2_0_G64", "M-Q2_0_g64.gguf"),
        (TERNARY, ":Q2_0-mtp", "M-Q2_0-mtp.gguf"),
        (TERNARY, ":F16", "old/m.f16.gguf"),
        (TERNARY, "/old/m.f16.gguf", "old/m.f16.gguf"),
        (["M-Q8_0-00001-of-00002.gguf", "M-Q8_0-00002-of-00002.gguf", "M-Q8_0.gguf"], "", "M-Q8_0.gguf"),
        (["M-mxfp4.gguf", "mmproj-Q8_0.gguf", "README.md"], "", "M-mxfp4.gguf"),
        (["M-BF16.gguf", "M_F16.gguf"], ":F16", "M_F16.gguf"),
        (["M-Q8_0.gguf", "M-UD-Q4_K_M.gguf", "M-Q4_K_M.gguf"], "", "M-Q4_K_M.gguf"),
        (["M-Q4_K_S.gguf", "m-q8_0.gguf", "config.json", "model.safetensors"], "", "m-q8_0.gguf"),
    ],
)
def test_a_name_downloads_only_the_file_that_it_means(hub, files, suffix, expected):
    hub.publish("owner/repo", files)
    assert locate_model(f"owner/repo{suffix}").read_text() == expected
    assert hub.downloads == [expected]


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (
            TERNARY,
            "",
            "no Q4_K_M or Q8_0.*: M-PQ2_0.gguf, M-Q2_0-mtp.gguf, M-Q2_0.gguf, M-Q2_0_g64.gguf, old/m",
        ),
        (["M-Q4_K_M.gguf"], ":Q4_K", "no Q4_K file.*M-Q4_K_M.gguf"),
        (["M-Q4_K_M.gguf"], ":K_M", "no K_M file"),
        (["M-2B-Q8_0.gguf", "M-4B-Q8_0.gguf"], "", "several Q8_0 files.*M-2B-Q8_0.gguf, M-4B-Q8_0.gguf"),
        (["M-Q8_0-00001-of-00002.gguf"], "", "no M-Q8_0-00002-of-00002.gguf"),
        (["M-Q8_0.gguf"], "/N.gguf", "no N.gguf.*M-Q8_0.gguf"),
        (["config.json", "model.safetensors"], ":IQ2_S", "cannot convert a checkpoint to IQ2_S.*Q4_K_M"),
        (["config.json", "model.onnx"], "", "has no checkpoint"),
    ],
)
def test_an_unclear_name_downloads_nothing(hub, files, suffix, message):
    hub.publish("owner/repo", files)
    with pytest.raises(ModelError, match=message):
        locate_model(f"owner/repo{suffix}")
    assert hub.downloads == []


@pytest.mark.parametrize("suffix", ["", ":q8_0", "/Q8_0/M-Q8_0-00002-of-00002.gguf"])
def test_a_split_model_comes_whole_and_then_works_offline(hub, suffix):
    parts = [f"Q8_0/M-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.publish("owner/repo", [*parts, "M-F16.gguf"])
    first = locate_model(f"owner/repo{suffix}")
    assert hub.downloads == parts
    assert [first.read_text(), first.with_name("M-Q8_0-00002-of-00002.gguf").read_text()] == parts
    hub.go_down()
    assert locate_model(f"owner/repo{suffix}") == first


def test_a_projector_comes_with_its_model_when_it_is_wanted(hub, capsys):
    hub.publish("owner/repo", ["Q8_0/M-Q8_0.gguf", "M-Q4_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf"])
    assert projectors_beside(locate_model("owner/repo")) == []
    hub.withheld.add("mmproj-F16.gguf")
    assert projectors_beside(locate_model("owner/repo", projector=True)) == []
    assert "will not see pictures" in capsys.readouterr().err
    hub.withheld.clear()
    (projector,) = projectors_beside(locate_model("owner/repo", projector=True))
    assert projector.read_text() == "mmproj-F16.gguf"


def test_a_file_is_downloaded_once_and_again_when_it_changes(hub):
    hub.publish("owner/repo", {"M-Q8_0.gguf": b"old"})
    assert locate_model("owner/repo") == locate_model("owner/repo")
    hub.publish("owner/repo", {"M-Q8_0.gguf": b"new"})
    assert locate_model("owner/repo").read_bytes() == b"new"
    assert len(hub.downloads) == 2


def test_downloads_of_any_revision_work_offline(hub):
    hub.publish("owner/repo", ["M-Q8_0.gguf"])
    first = locate_model("owner/repo")
    hub.publish("owner/repo", ["M-Q8_0.gguf", "M-Q4_0.gguf", "M-F16.gguf"])
    second = locate_model("owner/repo:Q4_0")
    hub.go_down()
    assert locate_model("owner/repo") == locate_model("owner/repo/M-Q8_0.gguf") == first
    assert locate_model("owner/repo:q4_0") == second
    for name in ("owner/repo:F16", "owner/other"):
        with pytest.raises(ModelError, match="hub cannot be reached"):
            locate_model(name)


def test_missing_and_gated_repositories_name_the_remedy(hub):
    with pytest.raises(ModelError, match="owner/repo:Q8_0 does not exist, on this disk or on the hub"):
        locate_model("owner/repo:Q8_0")
    hub.publish("owner/repo", ["M-Q8_0.gguf"])
    hub.gated.add("owner/repo")
    with pytest.raises(ModelError, match=r"gated.*hf auth login"):
        locate_model("owner/repo")


def test_a_local_file_comes_before_the_hub(hub):
    hub.publish("owner/repo", ["M.gguf"])
    local = Path("owner/repo/M.gguf")
    local.parent.mkdir(parents=True)
    local.touch()
    assert locate_model(str(local)) == local


@pytest.mark.parametrize(
    "name", ["typo.gguf", "typo", "modles/a.gguf", "models/old/typo.gguf", "./a/b", "/a/b", Path("a/b")]
)
def test_a_mistyped_path_is_a_missing_file(name):
    Path("models/old").mkdir(parents=True)
    with pytest.raises(ModelError, match=r"does not exist\. Check the path"):
        locate_model(name)
