"""One file gives the same logits here and in llama.cpp, whose values `peer.py` recorded."""

import pytest

from tests.models.peer import POSITIONS, our_logits, recorded_logits
from tests.support.model_files import (
    FLOAT_FILES,
    FLOAT_TOLERANCE,
    PACKED_FILES,
    PROMPT,
    RAW_TERNARY,
    mean_kl,
    relative_error,
)
from tests.support.mutations import assert_mutants_fail

# Each limit is two to three times the mean KL divergence that the CPU kernels give.
KL_LIMITS = {
    "llama3-Q4_0": 2e-4,
    "llama-tied-Q4_0-rotated": 2e-4,
    "qwen35-Q8_0-rotated": 4e-3,
    "llama-tiny-Q8_0": 3.5e-4,
    "llama-tiny-Q4_0": 4e-5,
    "llama-tiny-Q4_K_M": 3e-4,
    "llama-tiny-Q2_0-rotated": 3.5e-4,
    "qwen35-tiny-Q4_K_M": 3e-4,
    "qwen35-tiny-Q2_0-rotated": 1e-3,
    "qwen35-tiny-Q2_0-rotated-raw": 8e-4,
}


@pytest.mark.parametrize("case", FLOAT_FILES, ids=str)
def test_float_files(case, tmp_path):
    logits = our_logits(case.write(tmp_path), PROMPT)[POSITIONS]
    assert relative_error(logits, recorded_logits(case)) < FLOAT_TOLERANCE


@pytest.mark.parametrize("case", PACKED_FILES, ids=str)
def test_packed_files(case, tmp_path):
    """llama.cpp rounds activations to int8, so only the distributions can agree."""
    path, expected, limit = case.write(tmp_path), recorded_logits(case), KL_LIMITS[str(case)]
    assert mean_kl(expected, our_logits(path, PROMPT)[POSITIONS]) < limit
    assert_mutants_fail(path, expected, lambda mutant: our_logits(mutant, PROMPT)[POSITIONS], limit)


def test_a_rotated_ternary_hybrid_is_decoded_as_llama_cpp_decodes_it(tmp_path):
    """llama.cpp read this file packed, whereas it read the balanced one dequantized."""
    logits = our_logits(RAW_TERNARY.write(tmp_path), PROMPT)[POSITIONS]
    assert mean_kl(recorded_logits(RAW_TERNARY), logits) < KL_LIMITS[str(RAW_TERNARY)]
