"""A converted checkpoint gives the logits that `transformers` gives for the checkpoint itself."""

import pytest
import torch

from tests.models.peer import POSITIONS, our_logits, recorded_logits
from tests.support.checkpoints import tiny_model
from tests.support.model_files import FLOAT_FILES, FLOAT_TOLERANCE, PROMPT, relative_error


@torch.no_grad()
def transformers_logits(name):
    return tiny_model(name)(torch.tensor([PROMPT]), use_cache=False).logits[0]


@pytest.mark.parametrize("case", FLOAT_FILES, ids=str)
def test_our_logits_match(case, tmp_path):
    logits = our_logits(case.write(tmp_path), PROMPT)
    assert logits.dtype == torch.float32
    assert relative_error(transformers_logits(case.checkpoint), logits) < FLOAT_TOLERANCE


@pytest.mark.parametrize("case", FLOAT_FILES, ids=str)
def test_llama_cpps_recorded_logits_match(case):
    """This judges the converter with no help from our loader, which could share its mistake."""
    expected = transformers_logits(case.checkpoint)[POSITIONS]
    assert relative_error(expected, recorded_logits(case)) < FLOAT_TOLERANCE
