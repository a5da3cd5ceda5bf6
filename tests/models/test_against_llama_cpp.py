"""One file gives the same logits here and in llama.cpp, whose values `peer.py` recorded."""

import pytest

from tests.models.peer import POSITIONS, our_logits, recorded_logits
from tests.support.model_files import (
    FLOAT_FILES,
    FLOAT_TOLERANCE,
    PACKED_FILES,
    PACKED_TOLERANCE,
    PROMPT,
    mean_kl,
    relative_error,
)


@pytest.mark.parametrize("case", FLOAT_FILES, ids=str)
def test_float_files(case, tmp_path):
    logits = our_logits(case.write(tmp_path), PROMPT)[POSITIONS]
    assert relative_error(logits, recorded_logits(case)) < FLOAT_TOLERANCE


@pytest.mark.parametrize("case", PACKED_FILES, ids=str)
def test_packed_files(case, tmp_path):
    """llama.cpp rounds activations to int8, so only the distributions can agree."""
    logits = our_logits(case.write(tmp_path), PROMPT)[POSITIONS]
    assert mean_kl(logits, recorded_logits(case)) < PACKED_TOLERANCE
