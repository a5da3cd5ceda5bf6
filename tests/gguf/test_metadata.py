import numpy as np
import pytest

from ringlet.errors import ModelError
from ringlet.gguf import Metadata

VALUES = Metadata(
    {
        "llama.count": 3,
        "llama.epsilon": 0.5,
        "llama.name": "tiny",
        "llama.tied": False,
        "llama.rope.sections": np.array([1, 2]),
        "tokens": ["a", "b"],
    }
)


def test_getters_return_values_and_defaults():
    llama = VALUES.under("llama.")
    assert (llama.integer("count"), llama.number("epsilon"), llama.text("name")) == (3, 0.5, "tiny")
    assert llama.flag("tied", default=True) is False
    assert isinstance(llama.number("count"), float)
    assert llama.under("rope.").array("sections").tolist() == [1, 2]
    assert VALUES.array("tokens") == ["a", "b"]
    assert llama.integer("absent", 7) == 7
    assert llama.text("absent", None) is None


def test_a_view_is_a_mapping_of_its_own_keys():
    assert list(VALUES.under("llama.")) == ["count", "epsilon", "name", "tied", "rope.sections"]
    assert "tokens" not in VALUES.under("llama.")
    assert len(VALUES.under("qwen35.")) == 0


def test_a_missing_key_is_named_in_full():
    with pytest.raises(ModelError, match=r"lacks llama\.rope\.base"):
        VALUES.under("llama.").under("rope.").number("base")


@pytest.mark.parametrize(
    ("getter", "key"),
    [
        ("integer", "tied"),
        ("integer", "epsilon"),
        ("integer", "rope.sections"),
        ("number", "name"),
        ("text", "count"),
        ("flag", "count"),
        ("array", "name"),
    ],
)
def test_a_wrong_type_is_an_error_even_with_a_default(getter, key):
    with pytest.raises(ModelError, match=f"for llama.{key}, which must be"):
        getattr(VALUES.under("llama."), getter)(key, default=None)
