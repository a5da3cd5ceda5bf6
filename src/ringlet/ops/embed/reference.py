import torch
from torch import Tensor

from ringlet.quant import Packed


def embed(tokens: Tensor, table: Packed) -> Tensor:
    return Packed(table.type, table.blocks[tokens.to("cpu", torch.int64)]).dequantize().to(tokens.device)
