"""`logit_bias`, for all the rows of a step at once."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ringlet.device import Device


def add_biases(logits: Tensor, biases: Sequence[Mapping[int, float]], device: Device) -> None:
    """To `[rows, vocabulary]`, in place. The host does not wait."""

    def uploaded(values: list[int] | list[float], dtype: torch.dtype) -> Tensor:
        out = logits.new_empty(len(values), dtype=dtype)
        device.upload(torch.tensor(values, dtype=dtype, device="cpu"), out)
        return out

    rows = uploaded([row for row, bias in enumerate(biases) for _ in bias], torch.int64)
    ids = uploaded([token for bias in biases for token in bias], torch.int64)
    logits[rows, ids] += uploaded([amount for bias in biases for amount in bias.values()], logits.dtype)
