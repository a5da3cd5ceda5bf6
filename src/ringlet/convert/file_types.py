"""The file types that both we and llama.cpp can use, with their values of `general.file_type`."""

FILE_TYPES = {
    **{"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2, "Q2_0": 41},
    **{"Q6_K": 18, "Q5_K_M": 17, "Q4_K_M": 15},
}
